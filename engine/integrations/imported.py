"""Lets a framework's adapter resume from the framework's own checkpoint, after `tierctl import`."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tierctl.engine.api.checkpointer import Checkpointer
from tierctl.engine.load.directory import FolderRestorer
from tierctl.engine.load.loader import Restored, Target
from tierctl.engine.load.starting_point import TargetContext
from tierctl.engine.state.flatten.selection import Paths
from tierctl.engine.storage.reader import Reader
from tierctl.errors import Error, Mismatch
from tierctl.policies.config.load import PolicySource
from tierctl.policies.planning.lineage import LATEST, Name


class ResumingCheckpointer(Checkpointer):
    """A Checkpointer for a run whose checkpoints may be saved states or imported folders.

    One restore serves both kinds, so that a damaged checkpoint can fall back to one of the other kind.
    """

    _fill_folder: Callable[[str, Reader], None] | None = None
    _is_folder = False

    def __enter__(self) -> "ResumingCheckpointer":
        return self

    @contextmanager
    def resume(
        self, state: MutableMapping[Any, Any], checkpoint: Name, only: Paths = None
    ) -> Iterator[Path | None]:
        """Restores `state` and yields None, or yields an import's files as `restore_dir` does."""
        runtime = self._runtime
        folder = FolderRestorer(runtime.run, runtime.group, runtime.saver.pool)
        try:
            is_folder = self._restore_either(state, checkpoint, folder.fill, only) and self._is_folder
            yield folder.scratch.path if is_folder else None
            if is_folder:
                runtime.group.collective("the end of a resume")
        finally:
            folder.scratch.close()

    def latest(self) -> Restored | None:
        """The checkpoint from which a resume would start. None of its values or files are read."""
        return self._restore_either({}, LATEST, lambda call, reader: None)

    def _restore_either(
        self,
        state: MutableMapping[Any, Any],
        checkpoint: Name,
        fill_folder: Callable[[str, Reader], None],
        only: Paths = None,
    ) -> Restored | None:
        self._fill_folder = fill_folder
        try:
            return self.restore(state, checkpoint, only)
        finally:
            self._fill_folder = None

    def _restore(
        self, name: Name, source: PolicySource | None, target: TargetContext, resume_target: TargetContext
    ) -> Restored | None:
        return super()._restore(name, source, self._or_folder(target), resume_target)

    @contextmanager
    def _or_folder(self, context: TargetContext) -> Iterator[Target[Any]]:
        def load(fill_state: Callable[[Reader], Any], reader: Reader) -> Any:
            self._is_folder = reader.checkpoint.kind == "files"
            if self._is_folder and self._fill_folder:
                return self._fill_folder(target.call, reader)
            return fill_state(reader)

        with context as target:
            verified = target.load_verified and partial(load, target.load_verified)
            yield replace(target, load=partial(load, target.load), load_verified=verified)


@contextmanager
def explaining_failure(step: int, folder: Path | None = None) -> Iterator[None]:
    """Names the import in an error, instead of the temporary `folder`, and says how to go on."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        is_ours = isinstance(error, Error)
        cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
        cause = cause.replace(f"{folder}/", "") if folder else cause
        raise (type(error) if is_ours else Mismatch)(
            f"the imported step {step} cannot be loaded: {cause}. To start from something else, import that, "
            'or give the policy another "run"'
        ) from error
