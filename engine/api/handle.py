"""The Handle that `save` returns."""

from concurrent.futures import Future, wait
from dataclasses import dataclass

from tierctl.engine.api.reentrancy import ReentrancyGuard
from tierctl.engine.mover.client import MoverClient
from tierctl.engine.save.commit import CommitResult
from tierctl.engine.state.snapshot.fence import Fence
from tierctl.engine.storage.run import Run
from tierctl.errors import Timeout
from tierctl.tiers.util.deadline import Deadline


@dataclass(eq=False, repr=False)
class Handle:
    """One checkpoint that is being stored in the background. `Checkpointer.save` returns it.

    Attributes:
        step: The step that was saved.
    """

    step: int
    committing: Future[CommitResult]
    _run: Run
    _mover: MoverClient
    _fence: Fence | None
    _calls: ReentrancyGuard

    @property
    def id(self) -> str:
        """The checkpoint's id. Reading it waits until the first copy is sealed, and raises if none is."""
        return self.committed().id

    def wait(self, tier: str | None = None, timeout: float | None = None) -> None:
        """Waits until the checkpoint is sealed on a tier.

        One rank may call it without the others. On a per-node tier, it checks only its own node's share.
        On a tier that has `keep_weights` and no `keep`, it waits for the weights, unless the save is pinned.

        Args:
            tier: The tier's name. The default is every `auto` tier that takes this checkpoint.
            timeout: In seconds. Without one, the wait ends after `save.timeout` without progress.

        Raises:
            SaveFailed: The checkpoint did not reach the tier.
            Refused: The tier's `promote`, `every` or `keep` excludes this checkpoint.
            Timeout: The time ran out. Copying continues in the background.
        """
        if tier is not None:
            self._run.tier(tier)  # Raises for an unknown name.
        with self._calls.entering("wait"):
            deadline = Deadline(timeout)
            committed = self.committed(deadline.left)
            if tier != committed.tier:
                self._mover.wait_for(committed.id, committed.tier, tier, deadline)

    def committed(self, timeout: float | None = None) -> CommitResult:
        """Internal: waits for the commit. `timeout` is optional, since each wait in a commit has its own."""
        deadline = Deadline(timeout)
        if self._fence and (timeout is None or self._fence.is_copied_within(timeout)):
            self._fence.wait()
        if not wait([self.committing], deadline.left).done:
            raise Timeout(f"step {self.step} was not sealed on any tier within {timeout:g} s")
        return self.committing.result()
