"""Turns recorded calls into the changes that they make to the file systems below one folder."""

import os
import re
from collections import defaultdict
from itertools import count
from typing import NamedTuple

from faults.powercut.disk import ROOT, Disk, NameChange, Node, Sync, Write
from faults.powercut.strace import hexadecimal, text_of

ACKNOWLEDGED = "acknowledged: "
"""A program marks a moment in its trace by asking for access to this name, with a label after it."""

_HARMLESS = re.compile(
    r"\w*stat(at|fs|x)?|f?access(at2?)?|readlink(at)?|execve|fadvise64|flock|"
    r"f?chmod(at)?"  # The model has no modes.
)
_WITHOUT_PATHS = re.compile(r"sync|syncfs|msync|io_uring_\w+|io_submit")
"""Calls that can change any file without naming it."""


class Unmodelled(Exception):
    """The trace does something to a tier that the model does not know."""


class _OutOfOrder(Exception):
    """The call depends on another that has taken effect, although strace has not yet seen it end."""


class Step(NamedTuple):
    """One change to one disk."""

    disk: str
    change: NameChange | Write | Sync
    verb: str
    path: str
    """The path on that disk. For a rename or a link, it is the new path."""

    def __str__(self):
        return f"{self.verb} {self.disk}/{self.path}"


class Replay:
    """Applies calls to model disks. Each folder in `folder` is one disk, which starts empty."""

    def __init__(self, folder, disks):
        self.disks = {name: Disk() for name in disks}
        self.steps = []
        """The steps in order, with the label of each acknowledgement between them."""
        self._folder = f"{folder}/"
        self._numbers = count(ROOT + 1)
        self._positions = {}
        self._changed_at = defaultdict(list)
        self._last_seen = {}
        self._unnamed = {}
        """The files from O_TMPFILE, by the path that strace shows for them, even after a link."""
        self._unnamed_paths = {}
        """Those paths, by the number of the descriptor."""

    def apply_calls(self, calls):
        """Applies the calls that one command made."""
        self._changed_at = defaultdict(list, {node: [-1] * len(at) for node, at in self._changed_at.items()})
        waiting = list(filter(self._is_relevant, calls))
        while waiting:
            self._apply(waiting.pop(0), waiting)

    def _is_relevant(self, call):
        if _WITHOUT_PATHS.fullmatch(call.name):
            raise Unmodelled(call)
        if call.name.startswith(("access", "faccessat")):
            return any(hexadecimal(ACKNOWLEDGED) in argument for argument in call.arguments)
        if call.failed or _HARMLESS.fullmatch(call.name):
            return False
        arguments = call.arguments[:1] if call.name in ("write", "pwrite64") else call.arguments
        return any(hexadecimal(self._folder) in text for text in (*arguments, call.result))

    def _apply(self, call, waiting):
        """Applies a call, after any call in `waiting` that it depends on."""
        try:
            self._interpret(call)
        except _OutOfOrder as error:
            (path,) = error.args
            wanted = hexadecimal(self._folder + path) + '"'
            for other in (other for other in waiting if other.began < call.ended):
                if other.name.startswith(("mkdir", "rename", "link", "unlink", "rmdir")) and any(
                    argument.endswith(wanted) for argument in other.arguments
                ):
                    waiting.remove(other)
                    self._apply(other._replace(ended=call.ended), waiting)
                    return self._apply(call, waiting)
            if not _only_reads(call):  # What it opened may have gone before strace saw it end.
                raise Unmodelled(f"{call} cannot have worked, given what is known of {path}") from None

    def _interpret(self, call):
        if call.result.startswith("?"):
            raise Unmodelled(f"{call} never returned")
        match call.name, call.arguments:
            case ("access", [label, _]) | ("faccessat" | "faccessat2", [_, label, *_]):
                self.steps.append(text_of(label).decode().removeprefix(ACKNOWLEDGED))
            case "openat", [_, _, flags, *_]:
                self._open(call, flags.split("|"))
            case ("mkdir", [path, _]) | ("mkdirat", [_, path, _]):
                self._add(call, "mkdir", path, Node(next(self._numbers), True))
            case "linkat", [_, descriptor, _, new, "AT_SYMLINK_FOLLOW"] if text_of(descriptor).isdigit():
                self._add(call, "link", new, self._find(self._unnamed_paths[int(text_of(descriptor))]))
            case ("link", [old, new]) | ("linkat", [_, old, _, new, _]):
                self._add(call, "link", new, self._find(self._inner(old)))
            case (
                ("rename", [old, new]) | ("renameat", [_, old, _, new]) | ("renameat2", [_, old, _, new, "0"])
            ):
                self._rename(call, self._inner(old), self._inner(new))
            case ("unlink" | "rmdir", [path]) | ("unlinkat", [_, path, _]):
                self._remove(call, self._inner(path))
            case "pwrite64", [file, data, _, offset]:
                self._write(call, file, int(offset), text_of(data)[: int(call.result)])
            case "write", [file, data, _] if file in self._positions:
                self._write(call, file, self._positions[file], text_of(data)[: int(call.result)])
                self._positions[file] += int(call.result)
            case "lseek", [file, *_]:
                self._positions[file] = int(call.result)
            case "ftruncate", [file, size]:
                self._edit(call, file, lambda old: old[: int(size)].ljust(int(size), b"\0"))
            case "fallocate", [file, "0", "0", size]:
                self._edit(call, file, lambda old: old.ljust(int(size), b"\0"))
            case "fsync", [file]:
                self._sync(call, file)
            case "fcntl", [_, "F_GETFD" | "F_SETFD" | "F_GETFL", *_]:
                pass
            case _:
                raise Unmodelled(call)

    def _open(self, call, flags):
        if {"O_APPEND", "O_SYNC", "O_DSYNC"} & {*flags}:
            raise Unmodelled(call)
        self._positions[call.result] = 0
        path = self._inner(call.result)
        if "O_TMPFILE" in flags:
            self._unnamed[path] = Node(next(self._numbers), False)
            self._unnamed_paths[int(call.result.partition("<")[0])] = path
        elif "O_CREAT" in flags and not self._entry(path):
            self._add(call, "create", call.result, Node(next(self._numbers), False))
        elif "O_TRUNC" in flags:
            self._edit(call, call.result, lambda old: b"")
        else:
            self._find(path)

    def _add(self, call, verb, argument, node):
        path = self._inner(argument)
        if self._entry(path):
            raise _OutOfOrder(path)
        self._name(call, verb, path, {os.path.basename(path): node})

    def _rename(self, call, old, new):
        if os.path.dirname(old) != os.path.dirname(new):
            raise Unmodelled(call)
        self._name(call, "rename", new, {os.path.basename(old): None, os.path.basename(new): self._find(old)})

    def _remove(self, call, path):
        node = self._find(path)
        if node.is_folder and (left := self._disk(path).entries(node)):
            raise _OutOfOrder(f"{path}/{min(left)}")
        self._name(call, "rmdir" if node.is_folder else "unlink", path, {os.path.basename(path): None})

    def _name(self, call, verb, path, entries):
        self._change(call, verb, path, NameChange(self._find(os.path.dirname(path)), entries))

    def _write(self, call, file, offset, data):
        self._edit(
            call, file, lambda old: old[:offset].ljust(offset, b"\0") + data + old[offset + len(data) :]
        )

    def _edit(self, call, file, edit):
        node = self._find(path := self._inner(file))
        self._change(call, "write", path, Write(node, edit(self._disk(path).content(node))))

    def _sync(self, call, file):
        """Applies an fsync. If the folder has since been removed, the call still counts for that folder."""
        path = self._inner(file)
        if path in self._unnamed or not file.endswith("(deleted)"):
            node = self._last_seen.get(path) or self._find(path)
            covered = sum(ended < call.began for ended in self._changed_at[path.split("/")[0], node])
            self._step("fsync", path, Sync(node, covered))

    def _change(self, call, verb, path, change):
        self._changed_at[path.split("/")[0], change.node].append(call.ended)
        if isinstance(change, NameChange) and (node := change.entries[os.path.basename(path)]):
            self._last_seen[path] = node
        self._step(verb, path, change)

    def _step(self, verb, path, change):
        disk, _, inner = path.partition("/")
        self.disks[disk].apply(change)
        self.steps.append(Step(disk, change, verb, inner))

    def _inner(self, argument):
        path = text_of(argument).decode()
        if not path.startswith(self._folder) or os.path.normpath(path) != path:
            raise Unmodelled(f"{path} is not a plain path below {self._folder}")
        return path.removeprefix(self._folder)

    def _disk(self, path):
        return self.disks[path.partition("/")[0]]

    def _entry(self, path):
        folder, name = os.path.split(path)
        return self._disk(path).entries(self._find(folder)).get(name) if folder else Node(ROOT, True)

    def _find(self, path):
        if not (node := self._unnamed.get(path) or self._entry(path)):
            raise _OutOfOrder(path)
        return node


def _only_reads(call):
    return call.name == "openat" and call.arguments[2].startswith("O_RDONLY")
