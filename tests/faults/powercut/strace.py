"""Records the system calls of a command and of all that it starts."""

import re
import subprocess
from typing import NamedTuple

# All else is recorded, so that a new way to change a file reaches the replayer and is refused there.
_UNRECORDED = "read,pread64,preadv,preadv2,getdents64,close,futex,%signal,%clock,brk,munmap,mprotect,madvise"
_TEXT = re.compile(r'["<]((?:\\x[0-9a-f]{2})*)[">]')


class Call(NamedTuple):
    """One system call."""

    name: str
    arguments: list[str]
    """As strace shows them: each text, and the path behind each descriptor, is in hexadecimal."""
    result: str
    began: int
    ended: int
    """`began` and `ended` are line numbers in the trace. They give the order among threads and processes."""

    @property
    def failed(self):
        return self.result.startswith("-1")

    def __str__(self):
        shown = (_TEXT.sub(lambda text: repr(text_of(text[0]))[1:], a[:2000]) for a in self.arguments)
        return f"{self.name}({', '.join(argument[:200] for argument in shown)})"


def hexadecimal(text):
    return "".join(f"\\x{byte:02x}" for byte in text.encode())


def text_of(argument):
    """Decodes an argument: the bytes of a string, or the path of a descriptor."""
    assert not argument.endswith('"...'), "strace has cut a text short"
    inner = argument[1:-1] if argument[0] == '"' else argument[argument.index("<") + 1 : argument.index(">")]
    return bytes.fromhex(inner.replace("\\x", ""))


def record(command, log, status=0):
    """Runs the command under strace, and returns its calls."""
    options = ["--follow-forks", "--seccomp-bpf", "--quiet=all", "--signal=none", "-xx", "-y"]
    strace = ["strace", *options, f"--string-limit={32 << 20}", f"--trace=!{_UNRECORDED}", f"--output={log}"]
    done = subprocess.run([*strace, *map(str, command)], cwd="/", capture_output=True, text=True, timeout=150)
    assert done.returncode == status, done.stdout + done.stderr
    try:
        with open(log) as lines:
            return list(parse(lines))
    finally:
        log.unlink()


def parse(lines):
    """Yields the calls in the order in which they ended. A call that never returned has the result "?"."""
    unfinished = {}
    for number, line in enumerate(lines):
        thread, _, text = line.rstrip("\n").partition(" ")
        began, text = number, text.lstrip()
        if text.startswith("<... "):
            began, start = unfinished.pop(thread, (number, "unknown("))
            text = start + text.partition(" resumed>")[2]
        if text.endswith((" <unfinished ...>", " <detached ...>")):
            unfinished[thread] = began, text[: text.rindex(" <")]
        else:
            yield _call(text, began, number)
    for began, text in unfinished.values():
        yield _call(f"{text}) = ?", began, number)


def _call(text, began, ended):
    left, _, result = text.rpartition(" = ")
    name, _, arguments = left.rstrip().partition("(")
    assert arguments.endswith(")"), f"strace wrote an unknown line: {text[:200]}"
    return Call(name, arguments[:-1].split(", "), result, began, ended)
