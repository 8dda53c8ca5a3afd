"""A model of one file system, which knows what has been synced and so what a power cut can leave.

It promises what POSIX does and no more: syncing a file keeps its bytes but not its name, and syncing a
folder keeps its own entries but not the folder's name. Only a rename within a folder is atomic.
"""

from collections import defaultdict
from itertools import chain, combinations, product
from typing import NamedTuple

ROOT = 0
_MOST_FOR_ALL_SUBSETS = 8


class Node(NamedTuple):
    """An inode. The nodes of a file system are numbered from `ROOT`."""

    number: int
    is_folder: bool


class NameChange(NamedTuple):
    """An atomic change to the entries of a folder. None removes an entry."""

    node: Node
    entries: dict[str, Node | None]


class Write(NamedTuple):
    """A change to the content of a file."""

    node: Node
    content: bytes
    """The content of the whole file after the change."""


class Sync(NamedTuple):
    """An fsync of a file or folder."""

    node: Node
    count: int
    """The number of changes to the node that ended before the call began. Only those are synced."""


class Disk:
    """The changes made to one file system, and which of them are synced.

    An image of a disk is a frozenset of (path, content), with None as the content of a folder.
    """

    def __init__(self):
        self._changes = defaultdict(list)
        self._synced = defaultdict(int)

    def apply(self, change):
        if isinstance(change, Sync):
            self._synced[change.node] = max(self._synced[change.node], change.count)
        else:
            self._changes[change.node].append(change)

    def count(self, node):
        return len(self._changes[node])

    def is_synced(self, node, count):
        return self._synced[node] >= count

    def entries(self, folder, lost=()):
        """Returns the folder's entries. `lost` holds (folder, index) of each change to leave out."""
        found = {}
        for index, change in enumerate(self._changes[folder]):
            if (folder, index) not in lost:
                found.update(change.entries)
        return {name: node for name, node in found.items() if node}

    def content(self, file):
        return self._after(file, self.count(file))

    def image(self):
        """Returns the image with every change applied."""
        return _image(self._walk(()), self.content)

    def images_after_a_cut(self):
        """Returns every image that a power cut can leave now.

        Any subset of the unsynced name changes is lost. Unsynced bytes are kept, lost, or read as zeros.
        """
        unsynced = list(self._unsynced_names(Node(ROOT, True)))
        trees = {tuple(self._walk(set(lost))) for lost in _subsets(unsynced)}
        return {
            _image(tree, content_of)
            for tree, content_of in product(trees, (self.content, self._lost, self._zeroed))
        }

    def _unsynced_names(self, folder):
        """Yields (folder, index) of each unsynced change in every folder that a cut could leave reachable."""
        synced, changes = self._synced[folder], self._changes[folder]
        indexes = range(synced, len(changes))
        yield from ((folder, index) for index in indexes)
        children = {*self.entries(folder, {(folder, index) for index in indexes}).values()}
        children.update(node for change in changes[synced:] for node in change.entries.values() if node)
        for child in sorted(children):
            if child.is_folder:
                yield from self._unsynced_names(child)

    def _walk(self, lost, folder=None, prefix=""):
        for name, node in self.entries(folder or Node(ROOT, True), lost).items():
            yield prefix + name, node
            if node.is_folder:
                yield from self._walk(lost, node, f"{prefix}{name}/")

    def _after(self, file, count):
        return self._changes[file][count - 1].content if count else b""

    def _lost(self, file):
        return self._after(file, self._synced[file])

    def _zeroed(self, file):
        """Returns the file's content if its new size reached the disk and its new bytes did not."""
        return self._lost(file).ljust(len(self.content(file)), b"\0")


def _image(tree, content_of):
    return frozenset((path, None if node.is_folder else content_of(node)) for path, node in tree)


def _subsets(items):
    """Yields all subsets of a few items.

    Of many items, it yields the subsets that have or lack at most two, which still reorders every pair.
    """
    count = len(items)
    sizes = range(count + 1) if count <= _MOST_FOR_ALL_SUBSETS else (0, 1, 2, count - 2, count - 1, count)
    return chain.from_iterable(combinations(items, size) for size in sizes)
