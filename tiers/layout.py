"""The names of the files and folders of a run, and the order of its checkpoints.

`temporary_name` is public, for drivers.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Literal, NamedTuple

MANIFEST = "manifest.json"
FILES = "files"
"""The folder in a checkpoint that holds the files of another tool."""
COMPRESSED, INDEXES = "compressed", "indexes"
"""The folders in a compressed copy that hold each large file's frames, and its index."""
NOTES = "notes"
"""The folder in an unsealed copy in which its writers report progress and the files they have checked."""
FOLDERS = (FILES, COMPRESSED, INDEXES, NOTES)
MARKS = "marks"
LEASES = "leases"
JOURNAL = "journal"
POLICY = "policy.yaml"
POOL = ".pool"

Section = Literal["base", "weights", "rest"]
"""Where a tensor is stored: in a component that checkpoints share, with the weights, or in the checkpoint."""
SECTIONS: tuple[Section, ...] = ("base", "weights", "rest")

_ID = re.compile(r"(?:step|weights)-([0-9]{8,19})-g([0-9]{1,9})\.([0-9]{1,19})-([0-9a-f]{8})")
_BASE_ID = re.compile(r"base-[0-9a-f]{32}")
_OWN_FILE = re.compile(
    rf"manifest\.json|part-\d+\.(json|safetensors)|\.tierctl-\w+\.tmp|({'|'.join(FOLDERS)})/.+", re.S
)


class Generation(NamedTuple):
    """Identifies one job of a run, and orders the jobs. The token breaks ties between equal numbers."""

    number: int
    token: str

    @classmethod
    def after(cls, highest: "Generation | None") -> "Generation":
        """A generation with the next number."""
        return cls(highest.number + 1 if highest else 1, f"{secrets.randbits(31):08x}")

    @classmethod
    def just_after(cls, highest: "Generation | None") -> "Generation":
        """A generation for a job that cannot reach the home tier: the same number with a higher token.

        It sorts above the generations that the job sees, but below any that has started on the home tier
        since. A node that keeps restarting in isolation therefore never replaces the work that continued
        without it.
        """
        number, token = highest or (0, "0")
        higher = int(token, 16) + 1 + secrets.randbits(20)
        return cls(number, f"{higher:08x}") if higher < 1 << 32 else cls.after(highest)


class Position(NamedTuple):
    """A checkpoint's place in the order of the run: its generation, and its sequence number in it."""

    generation: Generation
    sequence: int


def checkpoint_id(step: int, position: Position) -> str:
    """The id of a checkpoint, which is also the name of its folder."""
    (number, token), sequence = position
    return f"step-{step:08d}-g{number}.{sequence}-{token}"


def is_id(name: str) -> bool:
    return name.startswith("step-") and _ID.fullmatch(name) is not None


def weights_id(checkpoint: str) -> str:
    """The id of a checkpoint's weights component, which is also the name of its folder."""
    return "weights-" + checkpoint.partition("-")[2]


def is_weights_id(name: str) -> bool:
    return name.startswith("weights-") and _ID.fullmatch(name) is not None


def has_manifest(folder: str) -> bool:
    """Whether the folder is of a kind that a manifest seals."""
    return is_id(folder) or is_weights_id(folder)


def checkpoint_of(id: str) -> str:
    """The id of the checkpoint whose weights have this id. Any other id is returned as it is."""
    return "step-" + id.partition("-")[2] if id.startswith("weights-") else id


def base_id(digest: str) -> str:
    """The id of the base whose bytes have this SHA-256, which is also the name of its folder."""
    return f"base-{digest[:32]}"


def is_base_id(name: str) -> bool:
    return _BASE_ID.fullmatch(name) is not None


def is_component_id(name: str) -> bool:
    return is_weights_id(name) or is_base_id(name)


def path_of(folder: str, name: str) -> str:
    """The path in the run's folder of a copy's file. The name of a component's file begins with a slash."""
    return name[1:] if name.startswith("/") else f"{folder}/{name}"


def parse_id(name: str) -> tuple[int, Position]:
    """Return the step and the position in the id of a checkpoint or of its weights."""
    match = _ID.fullmatch(name)
    if not match:
        raise ValueError(f"{name!r} is not a checkpoint id")
    return int(match[1]), Position(Generation(int(match[2]), match[4]), int(match[3]))


def scratch_id(token: str) -> str:
    """An id for a folder or a lease that belongs to no checkpoint. No checkpoint has generation 0."""
    return checkpoint_id(0, Position(Generation(0, token), 0))


def is_scratch(name: str) -> bool:
    return name.startswith("step-00000000-g0.0-")


def record_name(part: int) -> str:
    return f"part-{part:05d}.json"


def tensors_name(part: int, section: Section = "rest") -> str:
    """The name by which a part's record lists its tensors, or one section of them."""
    return ("" if section == "rest" else f"{section}/") + f"part-{part:05d}.safetensors"


def section_of(name: str) -> Section:
    """The section of a file that a record lists."""
    return "base" if name.startswith("base/") else "weights" if name.startswith("weights/") else "rest"


def format_ranges(numbers: Iterable[int]) -> str:
    """Format part or rank numbers as ranges, like "0-7, 16". A long list is truncated."""
    consecutive = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in consecutive]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(words[:8]) + (f" and {sum(map(len, runs[8:]))} more" if runs[8:] else "")


def is_own_file(name: str) -> bool:
    """Whether tierctl could have put a file of this name into a checkpoint's folder."""
    return _OWN_FILE.fullmatch(name) is not None


def is_inside(name: str) -> bool:
    """Whether `name` stays within the folder that it is relative to."""
    return "\0" not in name and all(piece not in ("", ".", "..") for piece in name.split("/"))


def temporary_name() -> str:
    """Return a unique file name for an unfinished write. tierctl never reads a file with such a name.

    If a crash leaves one in a checkpoint's folder, tierctl deletes it later.
    """
    return f".tierctl-{secrets.token_hex(8)}.tmp"


def is_temporary(name: str) -> bool:
    """Whether the last component of `name` came from `temporary_name`."""
    return re.fullmatch(r"\.tierctl-[0-9a-f]{16}\.tmp", name.rpartition("/")[2]) is not None
