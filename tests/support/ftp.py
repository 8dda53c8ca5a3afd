"""An FTP server on loopback, in a process of its own. Files in its folder switch faults on."""

import errno
import logging
import os
import subprocess
import sys
from pathlib import Path

from support import forking

USER, PASSWORD = "trainer", "hunter2-secret"


class FtpServer:
    def __init__(self, folder):
        self.folder, self.root, self.port = folder, folder / "root", 0
        self.root.mkdir()
        self.start()

    def start(self):
        command = [sys.executable, "-m", "support.ftp", self.folder, str(self.port)]
        environment = os.environ | {forking.MARKER: ""}
        self._process = forking.Popen(command, stdout=subprocess.PIPE, env=environment)
        self.port = int(self._process.stdout.readline())

    def stop(self):
        self._process.kill()
        self._process.communicate()

    def url(self, path, password=PASSWORD):
        return f"ftp://{USER}{f':{password}' if password else ''}@127.0.0.1:{self.port}/{path}"

    def fault(self, name, reply="550 Failed."):
        """Turns on full, no-mlsd, no-listing or no-data; or makes the FTP command `name` get `reply` once."""
        (draft := self.folder / "draft").write_text(reply)
        draft.rename(self.folder / name)


def serve(folder, port):
    from pyftpdlib.authorizers import DummyAuthorizer
    from pyftpdlib.filesystems import AbstractedFS
    from pyftpdlib.handlers import FTPHandler
    from pyftpdlib.servers import FTPServer

    class Files(AbstractedFS):
        def open(self, filename, mode):
            if "w" in mode and (folder / "full").exists():
                super().open(filename, mode).close()
                return open("/dev/full", "wb", buffering=0)
            return super().open(filename, mode)

        def listdir(self, path):
            if (folder / "no-listing").exists() and path != self.root:
                raise PermissionError(errno.EACCES, "Permission denied")
            return super().listdir(path)

    class Handler(FTPHandler):
        authorizer, abstracted_fs, auth_failed_timeout = DummyAuthorizer(), Files, 0

        def respond(self, reply, *rest, **options):
            if reply.startswith("426") and (folder / "full").exists():  # RFC 959's code for it.
                reply = "552 Exceeded storage allocation."
            super().respond(reply, *rest, **options)

        def pre_process_command(self, line, cmd, arg):
            if (folder / cmd).exists():
                reply = (folder / cmd).read_text()
                (folder / cmd).unlink()
                return self.respond(reply)
            if cmd == "MLSD" and (folder / "no-mlsd").exists():
                return self.respond("500 Unknown command.")
            if cmd == "PASV" and (folder / "no-data").exists():
                return self.respond("425 Cannot open a data connection.")
            return super().pre_process_command(line, cmd, arg)

    logging.basicConfig(level=logging.ERROR)
    Handler.authorizer.add_user(USER, PASSWORD, str(folder / "root"), perm="elradfmw")
    server = FTPServer(("127.0.0.1", port), Handler)
    print(server.address[1], flush=True)
    server.serve_forever()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), int(sys.argv[2]))
