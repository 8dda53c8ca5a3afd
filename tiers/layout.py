"""The names of things in a run's folder, and the order of its checkpoints."""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

MANIFEST = "manifest.json"
FILES = "files"
"""The folder, within a checkpoint, for the files of other tools."""
COMPRESSED, INDEXES = "compressed", "indexes"
"""The folders, within a compressed copy, in which each large file has its frames and their index."""
NOTES = "notes"
"""The folder, within a copy that many nodes are making, in which they tell their leader how they fare."""
FOLDERS = (FILES, COMPRESSED, INDEXES, NOTES)
MARKS = "marks"
LEASES = "leases"
JOURNAL = "journal"
POLICY = "policy.yaml"
POOL = ".pool"

_ID = re.compile(r"step-([0-9]{8,19})-g([0-9]{1,9})\.([0-9]{1,19})-([0-9a-f]{8})")
_OWN_FILE = re.compile(
    rf"manifest\.json|part-\d+\.(json|safetensors)|\.tierctl-\w+\.tmp|({'|'.join(FOLDERS)})/.+", re.S
)


class Generation(NamedTuple):
    """One job's turn at the run. The token orders two jobs that took the same number."""

    number: int
    token: str

    @classmethod
    def after(cls, highest: "Generation | None") -> "Generation":
        return cls(highest.number + 1 if highest else 1, f"{secrets.randbits(31):08x}")

    @classmethod
    def just_after(cls, highest: "Generation | None") -> "Generation":
        """For a job that cannot see home: above what it sees, but below any turn taken there since.

        However often a node restarts alone, it so never outranks the work that went on without it.
        """
        number, token = highest or (0, "0")
        higher = int(token, 16) + 1 + secrets.randbits(20)
        return cls(number, f"{higher:08x}") if higher < 1 << 32 else cls.after(highest)


class Position(NamedTuple):
    """Where a checkpoint stands in the run's order."""

    generation: Generation
    sequence: int


def checkpoint_id(step: int, position: Position) -> str:
    (number, token), sequence = position
    return f"step-{step:08d}-g{number}.{sequence}-{token}"


def is_id(name: str) -> bool:
    return _ID.fullmatch(name) is not None


def parse_id(name: str) -> tuple[int, Position]:
    """The step and the position, which are so known even where the manifest cannot be read."""
    match = _ID.fullmatch(name)
    if not match:
        raise ValueError(f"{name!r} is not a checkpoint id")
    return int(match[1]), Position(Generation(int(match[2]), match[4]), int(match[3]))


def scratch_id(token: str) -> str:
    """For what needs a copy's folder or lease without being one. No checkpoint has generation 0."""
    return checkpoint_id(0, Position(Generation(0, token), 0))


def is_scratch(name: str) -> bool:
    return name.startswith("step-00000000-g0.0-")


def record_name(part: int) -> str:
    return f"part-{part:05d}.json"


def tensors_name(part: int) -> str:
    return f"part-{part:05d}.safetensors"


def spell_numbers(numbers: Iterable[int]) -> str:
    """Of parts or ranks, like "0-7, 16"; cut short if that is long."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda at: at[1] - at[0])]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(words[:8]) + (f" and {sum(map(len, runs[8:]))} more" if runs[8:] else "")


def is_own_file(name: str) -> bool:
    """Whether tierctl could have put a file of this name into a checkpoint's folder."""
    return _OWN_FILE.fullmatch(name) is not None


def is_inside(name: str) -> bool:
    """Whether `name` stays within the folder that it is relative to."""
    return "\0" not in name and all(piece not in ("", ".", "..") for piece in name.split("/"))


def temporary_name() -> str:
    return f".tierctl-{secrets.token_hex(8)}.tmp"


def is_temporary(name: str) -> bool:
    return re.fullmatch(r"\.tierctl-[0-9a-f]{16}\.tmp", name.rpartition("/")[2]) is not None
