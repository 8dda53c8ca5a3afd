"""What `save` returns."""

from concurrent.futures import Future, wait

from tierctl.engine.api.reentrancy import ReentrancyGuard
from tierctl.engine.mover.node import Node
from tierctl.engine.save.commit import CommitResult
from tierctl.engine.state.snapshot.fence import Fence
from tierctl.engine.storage.run import Run
from tierctl.errors import Timeout
from tierctl.tiers.util.deadline import Deadline


class Handle:
    """One save, on its way down the tiers."""

    def __init__(
        self,
        step: int,
        committing: Future[CommitResult],
        run: Run,
        node: Node,
        fence: Fence | None,
        guard: ReentrancyGuard,
    ) -> None:
        self.step = step
        self.committing = committing
        self._run = run
        self._node = node
        self._fence = fence
        self._guard = guard

    @property
    def id(self) -> str:
        """Waits until the checkpoint has its first copy."""
        return self.committed().id

    def committed(self, timeout: float | None = None) -> CommitResult:
        """Landing ends by itself, since every wait for a tier or a rank has a deadline."""
        deadline = Deadline(timeout)
        if self._fence and (timeout is None or self._fence.is_copied_within(timeout)):
            self._fence.wait()
        if not wait([self.committing], deadline.left).done:
            raise Timeout(f"step {self.step} was not sealed on any tier within {timeout:g} s")
        return self.committing.result()

    def committed_for_next_save(self) -> CommitResult:
        """Training waits for this, so it ends before the other ranks' next collective would give up."""
        with self._node.awaiting_last_save():
            return self.committed()

    def wait(self, tier: str | None = None, timeout: float | None = None) -> None:
        """Block until the copy is sealed on `tier`; by default, on every `auto` tier that takes it.

        One rank may call it without the others. Of the tiers that each node has, it then knows its own.
        """
        if tier is not None:
            self._run.tier(tier)
        with self._guard.entering("wait"):
            deadline = Deadline(timeout)
            committed = self.committed(deadline.left)
            if tier != committed.tier:
                self._node.await_copy(committed.id, committed.tier, tier, deadline.left)


class LastSave:
    """A job's newest save, and the newest that is known to be sealed."""

    def __init__(self) -> None:
        self.handle: Handle | None = None
        self.committed: CommitResult | None = None
        self._is_accounted_for = True

    def note(self, handle: Handle) -> None:
        self.handle, self._is_accounted_for = handle, False

    def await_commit(self, timeout: float | None) -> None:
        if self.handle:
            self.committed = self.handle.committed(timeout)

    def account_for(self) -> None:
        """Raises if it was sealed nowhere; but only once, so that the job can go on saving."""
        if self.handle and not self._is_accounted_for:
            try:
                self.committed = self.handle.committed_for_next_save()
            finally:
                self._is_accounted_for = True
