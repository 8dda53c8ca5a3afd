"""Waits until a checkpoint has reached a tier, and explains it if it never will."""

from collections.abc import Callable
from concurrent.futures import Future

from tierctl.engine.distributed.errors import as_error, as_failure
from tierctl.engine.mover.process import MoverProcess
from tierctl.engine.mover.protocol import MoverStatus
from tierctl.errors import Refused, Replaced, SaveFailed
from tierctl.policies.config.schema import Policy
from tierctl.tiers import layout
from tierctl.tiers.util.deadline import Deadline


class CopyWaits:
    """The waits of all of a node's ranks. They run on the rank that leads the node."""

    def __init__(
        self, policy: Policy, process: MoverProcess, wait_on_parent: Callable[..., None] | None = None
    ) -> None:
        """`wait_on_parent` calls `wait` on the next node towards rank 0, which itself has none."""
        self._policy = policy
        self._process = process
        self._wait_on_parent = wait_on_parent
        self._waits: dict[object, Future[None]] = {}

    def wait(self, id: str, tier: str | None, shared_only: bool, timeout: float | None) -> None:
        """Waits on this node's mover for per-node tiers, and on rank 0's for shared tiers.

        Ranks that wait for the same thing at once share one wait, so that rank 0 gets only a few calls.
        """
        key, own = (id, tier, shared_only, timeout), Future[None]()
        if (running := self._waits.setdefault(key, own)) is not own:
            return running.result()
        deadline = Deadline(timeout)
        is_shared = tier is not None and not self._policy.tier(tier).per_node
        try:
            if not (self._wait_on_parent and (is_shared or shared_only)):
                self._wait_on_own_mover(id, tier, shared_only, timeout)
            if self._wait_on_parent and (is_shared or tier is None):
                left = deadline.left
                self._wait_on_parent(id, tier, True, left and round(left, 1))
            own.set_result(None)
        except BaseException as error:
            own.set_exception(as_error(as_failure(error)))
            raise
        finally:
            del self._waits[key]

    def _wait_on_own_mover(self, id: str, tier: str | None, shared_only: bool, timeout: float | None) -> None:
        process, (step, position), weights = self._process, layout.parse_id(id), layout.weights_id(id)
        tiers = {t.name for t in self._policy.tiers if tier in (None, t.name)}
        tiers -= {t.name for t in self._policy.tiers if shared_only and t.per_node}

        def pending(status: MoverStatus) -> list[str | None]:
            """For each awaited copy that is not made yet, its failure, or None while it is under way."""
            return [c.failure for c in status.pending if c.checkpoint in (id, weights) and c.tier in tiers]

        def is_done(status: MoverStatus) -> bool:
            return tier in process.tiers_with(id) or (status.serial >= serial and all(pending(status)))

        if tier not in process.tiers_with(id) and not process.is_stopped:
            serial = process.send(retry=True)
            goal = f'tier "{tier}"' if tier else "its tiers"
            process.wait(is_done, f"step {step} to reach {goal}", timeout)
        status = process.status
        if tier in process.tiers_with(id):
            return
        has_weights = tier in process.tiers_with(weights)
        if tier and has_weights and self._policy.tier(tier).takes_only_weights and not pending(status):
            return
        raise_failures(*pending(status), *map(status.damaged.get, (id, weights)), status.listing_error)
        if status.replaced == position.generation:
            raise Replaced(f"step {step} no longer counts: another job or a rollback has taken over the run")
        if process.is_stopped and (pending(status) or not status.is_drained(process.request.serial)):
            raise SaveFailed(f'close did not finish copying step {step}; "tierctl ls" shows where it is')
        if tier is not None:
            takes = "takes only the weights of" if has_weights else "does not take"
            raise Refused(
                f'tier "{tier}" {takes} step {step}, by its promote, every and keep; '
                f'"tierctl promote {step} --to {tier}" copies it there'
            )


def raise_failures(*failures: str | None) -> None:
    """Raises SaveFailed if any of these is not None."""
    if any(failures):
        raise SaveFailed("; ".join(filter(None, failures)))
