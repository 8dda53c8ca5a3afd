"""One call of a Checkpointer's `restore`: from its own run, or else from the run that it starts from."""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

from tierctl.engine.job import Job
from tierctl.engine.ranks.cluster import Cluster
from tierctl.engine.ranks.network import Network
from tierctl.engine.ranks.ranks import Ranks
from tierctl.engine.ranks.recovery import Recovery, Use
from tierctl.engine.reader import Reader
from tierctl.engine.resume import Restored, Warn, is_latest, is_new_run, read_from, resume, why_stranded
from tierctl.engine.sight import require_nothing_left_behind
from tierctl.engine.state.restore import restore_into
from tierctl.engine.state.selection import Paths, Selection
from tierctl.policies.lineage import LATEST, Name
from tierctl.policies.load import PolicySource
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.marks import Start


class RestoreRequest(NamedTuple):
    checkpoint: Name
    source: PolicySource | None
    fill: Callable[[Reader, bool, str], None]
    """Called on all ranks for each checkpoint to try. It is told whether the caller's choices apply, as they
    do not once a run with a `source` has checkpoints of its own; and the call's name, for agreements."""


def state_request(
    state: MutableMapping[Any, Any],
    ranks: Ranks,
    checkpoint: Name,
    only: Paths,
    skip: Paths,
    source: PolicySource | None,
) -> RestoreRequest:
    # Each checkpoint that is tried goes through them anew.
    only, skip = (list(paths) if isinstance(paths, Iterator) else paths for paths in (only, skip))

    def fill(reader: Reader, as_asked: bool, what: str) -> None:
        restore_into(reader, state, Selection(only, skip) if as_asked else Selection(), ranks, what)

    return RestoreRequest(checkpoint, source, fill)


def has_checkpoint(run: Cluster, ranks: Ranks) -> bool:
    """Every rank calls it."""
    run.take_stock(what := "has_checkpoint")
    return not ranks.agree(what, decide=lambda _: _is_new(run, run.survey(), ranks))


def _is_new(run: Cluster, inventory: Inventory, ranks: Ranks) -> bool:
    if is_new := is_new_run(run, inventory):
        require_nothing_left_behind(run.policy, inventory, ranks.node_names)
    return is_new


class Restorer:
    def __init__(
        self, run: Cluster, ranks: Ranks, network: Network, job: Job | None, request: RestoreRequest
    ) -> None:
        self.stranded: str | None = None
        """A warning for a job that goes on to save nothing."""
        self.used_source = False
        self._run = run
        self._ranks = ranks
        self._job = job
        self._request = request
        name = LATEST if is_latest(request.checkpoint) else request.checkpoint
        self._what = f"a restore of {name}" + ("" if request.source is None else " with a source")
        self._recovery = Recovery(run, ranks, network, self._what, request.source, self._use)

    def run(self) -> Restored | None:
        with self._ranks.working(self._what):
            return self._recovery.run(self._lead)

    def _lead(self, use: Use, warn: Warn) -> Restored | None:
        assert self._job
        run, inventory, (checkpoint, source, _) = self._run, self._run.survey(), self._request
        is_new = _is_new(run, inventory, self._ranks)
        if source is not None and is_new:
            self.used_source = True
            _, restored = read_from(source, checkpoint, use, warn)
            self._job.restored(None, inventory, as_latest=False)
            return restored
        checkpoint = checkpoint if source is None else LATEST
        if is_new and is_latest(checkpoint):
            if inventory.marks.of(Start):
                warn(f'the run "{run.policy.run}" has saved before, but no checkpoint is left')
            return None
        _, restored, manifest = resume(run, inventory, checkpoint, use, warn=warn)
        self._job.restored(manifest, inventory, as_latest=is_latest(checkpoint))
        self.stranded = why_stranded(run.policy, inventory, manifest)
        return restored

    def _use(self, reader: Reader) -> None:
        self.used_source |= self._recovery.is_from_source
        self._request.fill(reader, self._request.source is None or self.used_source, self._what)
