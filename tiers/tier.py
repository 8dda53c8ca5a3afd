"""One run's folder on one tier, and the copies in it."""

from collections.abc import Container, Iterable, Iterator
from functools import partial

from tierctl.errors import Corrupt, Denied, Frozen, Missing
from tierctl.tiers import layout
from tierctl.tiers.driver import Thaw
from tierctl.tiers.format import document
from tierctl.tiers.format.limits import MAX_DOCUMENT_SIZE
from tierctl.tiers.format.manifest import Compression, Manifest
from tierctl.tiers.tier_leases import TierLeases
from tierctl.tiers.tier_marks import TierMarks
from tierctl.tiers.util.log import ignoring
from tierctl.tiers.util.threads import pipeline


class Tier(TierMarks, TierLeases):
    """One run's folder on one tier: its files, marks, leases and copies. Names are relative to that folder.

    This class has the methods for copies, and its base classes have the others.
    """

    def manifest(self, checkpoint: str) -> Manifest:
        """The manifest of a checkpoint or of its weights. In memory, the whole copy has the weights."""
        name = f"{checkpoint}/{layout.MANIFEST}"
        try:
            data = self._read_start(name)
        except Missing:
            if self.driver.per_node and layout.is_weights_id(checkpoint):  # It may be another node's memory.
                whole = self.manifest(layout.checkpoint_of(checkpoint))
                if whole.joined and whole.weights:
                    return whole.weights_only()
            raise
        manifest = document.decode(Manifest, data, self.describe(name), MAX_DOCUMENT_SIZE)
        if manifest.id != checkpoint:
            raise Corrupt(f"{self.describe(name)} belongs to {manifest.id}")
        return manifest

    def has(self, checkpoint: str) -> bool:
        """Whether the tier has that copy, sealed by a readable manifest."""
        try:
            self.manifest(checkpoint)
        except (Missing, Corrupt):
            return False
        return True

    def thaw(self, checkpoint: str, without: Container[str] = ()) -> Thaw | None:
        """Start to thaw a copy, except for the components in `without`.

        Returns the longest estimate, or None if all the files are readable.
        """
        paths = [path for path in self._finished_files(checkpoint) if path.partition("/")[0] not in without]
        thaws = pipeline(partial(self._call, self.driver.thaw), paths, self.driver.parallelism)
        return max(filter(None, thaws), default=None)

    def is_frozen(self, checkpoint: str) -> bool:
        """Whether any file of a copy needs a thaw. It uses `open`, since on Lustre `read` starts one."""
        try:
            self._for_each_file(lambda path: self.open(path)(0, 1), self._finished_files(checkpoint))
        except Frozen:
            return True
        return False

    def seal(self, manifest: Manifest) -> None:
        """Write a copy's manifest. Only `CopyWriter` calls this, since it knows when that is safe."""
        name = f"{manifest.id}/{layout.MANIFEST}"
        self.write(name, document.encode_checked(manifest, self.describe(name)))

    def files(self, checkpoint: str) -> list[str]:
        """The names of tierctl's files in a copy's folder. Files that others put there are left out."""

        def walk(inner: str) -> Iterator[str]:
            for entry in self.list_folder(f"{checkpoint}/{inner}"):
                if not entry.is_folder:
                    yield inner + entry.name
                elif inner or entry.name in layout.FOLDERS:
                    yield from walk(f"{inner}{entry.name}/")

        return [name for name in walk("") if layout.is_own_file(name)]

    def erase(self, checkpoint: str) -> None:
        """Delete a copy. The manifest is deleted first, so that an incomplete copy is never listed."""
        copy = self._require_known_format(checkpoint)
        self.delete(f"{checkpoint}/{layout.MANIFEST}")
        self.delete_files(checkpoint, self.files(checkpoint))
        if not (copy and copy.bytes < self.driver.tidy_size):
            self.tidy(checkpoint)

    def _require_known_format(self, checkpoint: str) -> Manifest | None:
        """Raise NewerFormat if a later release wrote the copy. The caller's listing may be out of date.

        It reads the manifest and the start of one record, and starts no thaw. Returns the manifest if both
        could be read.
        """
        with ignoring(Missing, Corrupt, Frozen, Denied, doing="reading the format of a copy to be deleted"):
            copy = self.manifest(checkpoint)
            for part in copy.parts_here[:1]:
                name = f"{checkpoint}/{layout.record_name(part)}"
                start = self.open(name)(0, document.START_SIZE)
                document.require_known_format(bytes(start), self.describe(name))
            return copy
        return None

    def delete_files(self, checkpoint: str, names: Iterable[str]) -> None:
        self.delete_all([layout.path_of(checkpoint, name) for name in names])

    def _finished_files(self, checkpoint: str) -> list[str]:
        """The paths of the files of a copy and of its components."""
        files = {checkpoint: self.files(checkpoint)}
        with ignoring(Missing, Corrupt, Frozen, doing="looking up the components of a copy"):
            copy = self.manifest(checkpoint)
            files |= {id: self.files(id) for id in copy.components}
            for id in filter(layout.is_component_id, files):
                files[id] = _stored_as(files[id], copy.compression)
        paths = (f"{folder}/{name}" for folder, names in files.items() for name in names)
        return [path for path in paths if not layout.is_temporary(path)]


def _stored_as(names: list[str], compression: Compression | None) -> list[str]:
    """The files of a component that a copy with this compression reads. A component may have both forms."""
    if compression:
        found = set(names)
        return [name for name in names if f"{layout.COMPRESSED}/{name}" not in found]
    return [name for name in names if name.partition("/")[0] not in (layout.COMPRESSED, layout.INDEXES)]
