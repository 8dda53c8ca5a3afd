"""A fake of Lustre's `lfs`, written from its manual pages. This file is also the program itself."""

import getopt
import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path


class Lfs:
    """Installs and controls the fake. Its state is in `folder`, which must be on PATH.

    Files are identified by inode, so that their state follows a rename.
    """

    def __init__(self, folder):
        self.folder = Path(folder)

    def install(self):
        self.folder.mkdir()
        command = shlex.join([sys.executable, "-IS", __file__, str(self.folder)])
        (self.folder / "lfs").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (self.folder / "lfs").chmod(0o755)
        (self.folder / "calls").touch()
        self.behave()

    def behave(self, forbid=(), hang=(), quotas=None):
        """Sets the commands that fail or hang. `quotas` maps -u or -g to (used, soft, hard, grace) in KiB."""
        rules = {"forbid": forbid, "hang": hang, "quotas": quotas or {}}
        (self.folder / "rules").write_text(json.dumps(rules))

    def calls(self, command):
        calls = map(json.loads, (self.folder / "calls").read_text().splitlines())
        return [call for call in calls if call["arguments"][0] == command]

    def layout(self, path):
        """Returns (stripe count, stripe size), where 0 is the default. None without setstripe."""
        note = self._note(path, "layout")
        return tuple(json.loads(note.read_text())) if note.exists() else None

    def release(self, path, lost=False):
        """Releases the file as HSM does: it keeps its size, and its blocks move to the archive."""
        data = path.read_bytes()
        self._note(path, "archived").write_bytes(data)
        if lost:
            self._note(path, "lost").touch()
        os.truncate(path, 0)
        os.truncate(path, len(data))

    def finish_restore(self, path):
        assert self._note(path, "wanted").exists(), "nobody asked for it"
        path.write_bytes(self._note(path, "archived").read_bytes())
        self._note(path, "archived").unlink()

    def _note(self, path, kind):
        return self.folder / f"{os.stat(path).st_ino}.{kind}"

    def main(self, command, *arguments):
        with open(self.folder / "calls", "a") as calls:
            print(json.dumps({"pid": os.getpid(), "arguments": [command, *arguments]}), file=calls)
        self._rules = json.loads((self.folder / "rules").read_text())
        if command in self._rules["hang"]:
            signal.pause()
        flags = {"setstripe": "c:S:", "quota": "qu:g:", "hsm_state": "", "hsm_restore": ""}
        try:
            options, (path,) = getopt.gnu_getopt(arguments, flags[command])
            if command in self._rules["forbid"]:
                raise PermissionError(1, "Operation not permitted")
            getattr(self, f"_{command}")(dict(options), path)
        except (getopt.GetoptError, KeyError, ValueError, OSError) as error:
            sys.exit(f"lfs {command}: {error}")

    def _setstripe(self, options, path):
        count = int(options.get("-c", 0))
        if not -1 <= count <= 2000:
            raise ValueError(f"invalid stripe count '{count}'")
        if not (spelled := re.fullmatch(r"(\d+)([KMG]?)", options.get("-S", "0").upper())):
            raise ValueError("invalid stripe size")
        size = int(spelled[1]) << 10 * " KMG".index(spelled[2] or " ")
        if size % 65536 or size >= 1 << 32:
            raise ValueError(f"invalid stripe size {size}: must be a multiple of 65536 below 4GiB")
        if not os.path.isdir(path):  # A file that exists has its layout already.
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        self._note(path, "layout").write_text(json.dumps([count, size]))

    def _quota(self, options, path):
        os.stat(path)
        (kind,) = options.keys() - {"-q"}
        used, soft, hard, grace = self._rules["quotas"].get(kind, (0, 0, 0, "-"))
        star = "*" if any(limit and used >= limit for limit in (soft, hard)) else " "
        if "-q" not in options:
            print(f"Disk quotas for {options[kind]}:\n     Filesystem  kbytes   quota   limit   grace")
        name = f"{path}\n{'':15}" if len(path) > 15 else f"{path:>15}"
        print(f"{name} {used:7}{star} {soft:6} {hard:7} {grace:>7} {12:7}  {0:6} {0:7} {'-':>7}")

    def _hsm_state(self, options, path):
        if self._note(path, "lost").exists():
            print(f"{path}: (0x0000004d) released exists archived lost_from_hsm, archive_id:1")
        elif self._note(path, "archived").exists():
            print(f"{path}: (0x0000000d) released exists archived, archive_id:1")
        else:
            print(f"{path}: (0x00000000)")

    def _hsm_restore(self, options, path):
        self._note(path, "wanted").touch()


if __name__ == "__main__":
    Lfs(sys.argv[1]).main(*sys.argv[2:])
