"""The scratch run of a drill: the policy's tiers under a temporary run name."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from tierctl.engine.operations.context import CommandContext
from tierctl.engine.operations.promote import promote
from tierctl.engine.storage.reader import Reader
from tierctl.engine.storage.run import Run
from tierctl.engine.storage.transfer import RateLimiter, transfer
from tierctl.errors import Error, TierError, UsageError
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers.format.leases import is_running, this_process
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import for_each

_PREFIX = "tierctl-drill-"
_CONTROL = ".control"
_KEEP_ALL = 1000


def scratch_policy(policy: Policy, run: str, every: int) -> Policy:
    """The scratch run's policy. It saves by steps and deletes nothing, so that saves can be compared."""
    data = policy.as_data()
    complete = _complete_tier(policy)
    for tier, entry in zip(policy.tiers, data["tiers"], strict=True):
        entry.pop("every", None)
        entry.pop("keep", None)
        entry.pop("keep_weights", None)
        if tier.name == complete:
            entry |= {"keep": {"last": _KEEP_ALL}} if tier.is_memory else {"promote": "auto"}
            if policy.keeps_weights and not tier.is_memory:  # The saves are then split as in the real run.
                entry |= {key: {"last": _KEEP_ALL} for key in ("keep", "keep_weights")}
        if tier.driver_type(tier.path, tier.driver_options).minimum_storage:
            entry.pop("storage_class", None)  # It would be billed for months, and might need a thaw.
    kept = "snapshot", "check_finite", "incremental", "timeout"
    save: dict[str, Any] = {key: getattr(policy.save, key) for key in kept}
    return Policy.model_validate(data | {"run": run, "save": save | {"every": f"{every} steps"}})


def _complete_tier(policy: Policy) -> str:
    """The tier that takes every checkpoint: the first on disk, or else the memory tier."""
    return min(policy.training_tiers, key=lambda tier: tier.is_memory).name


class Scratch:
    """Manages the scratch run. Use it in a `with` block, at whose end all its data is deleted."""

    def __init__(self, real: Policy, every: int) -> None:
        self.policy = scratch_policy(real, _PREFIX + this_process(), every)
        self._run = Run(self.policy)
        self._training_run = Run(self.policy, training=True)
        self._controls = self._tiers_of(self.policy.run + _CONTROL)[_complete_tier(real)]
        """Holds the control's checkpoints, under a run name that the script does not see."""
        self.outages: dict[str, Error] = {}

    def __enter__(self) -> "Scratch":
        listings = self._run.list_tiers().listings
        self.outages = {name: listing.error for name, listing in listings.items() if listing.error}
        for name in self._training_run.tiers:
            if name in self.outages:
                raise self.outages[name]
        for run in self._stale_runs() | {self._controls.run}:
            for tier in self._reachable(self._tiers_of(run).values()):
                with ignoring(TierError, doing=f"deleting the old drill {run}"):  # It may be another user's.
                    _erase(tier)
        return self

    def __exit__(self, *_: object) -> None:
        for tier in [*self._reachable(self._run.tiers.values()), self._controls]:
            try:
                _erase(tier)
            except TierError as error:
                log.warning("%s; the drill's data is left in %s", error, tier.describe(""))

    def saved(self, resumed: Manifest | None = None) -> dict[int, Manifest]:
        """The script's last checkpoint of each step, in order, except the one that it `resumed` from."""
        inventory = self._training_run.list_tiers()
        if inventory.shares:
            raise UsageError(
                "the script runs on several nodes, and a drill can stop and clean up only this one; end it "
                f'there, remove the run "{self.policy.run}" from their tiers, and drill on one node'
            )
        return {c.step: c for c in Lineage(inventory).live.values() if not resumed or c.id != resumed.id}

    def store_controls(self, checkpoints: Iterable[Manifest]) -> None:
        """Copies the control's checkpoints to where the script cannot see or delete them."""
        for checkpoint in checkpoints:
            with self.read(checkpoint) as reader:
                transfer(reader, self._controls, RateLimiter())

    def wipe(self) -> None:
        for tier in self._reachable(self._run.tiers.values()):
            _erase(tier)

    def leave_only(self, control: Manifest, tier: str) -> None:
        """Leaves one checkpoint of the control on `tier`, as if all other tiers were lost.

        If training cannot reach that tier, the checkpoint is promoted to the home tier, as a user would do.
        """
        if tier in self.outages:
            raise self.outages[tier]
        self.wipe()
        with self.read_control(control) as reader:
            transfer(reader, self._run.tiers[tier], RateLimiter())
        if not self.policy.tier(tier).training_access:
            with CommandContext(self._run) as context:
                promote(context, control, self.policy.home.name, tier)

    def read(self, checkpoint: Manifest) -> Reader:
        return Reader(
            checkpoint.as_saved(), self._training_run.sources(self._training_run.list_tiers(), checkpoint)
        )

    def read_control(self, checkpoint: Manifest) -> Reader:
        return Reader(checkpoint.as_saved(), [self._controls])

    def _tiers_of(self, run: str) -> dict[str, Tier]:
        return Run(self.policy.model_copy(update={"run": run})).tiers

    def _reachable(self, tiers: Iterable[Tier]) -> list[Tier]:
        return [tier for tier in tiers if tier.name not in self.outages]

    def _stale_runs(self) -> set[str]:
        """The scratch runs that killed drills have left on this machine.

        This drill's own name is included, since a killed drill may have had the same process id.
        """
        names = {self.policy.run}
        for tier in self._reachable(self._run.tiers.values()):
            with ignoring(TierError, doing=f'looking for old drills on tier "{tier.name}"'):
                found = (entry.name for entry in tier.watchdog.call(partial(tier.driver.list, "")))
                names |= set(filter(_is_stale, found))
        return names


def _is_stale(run: str) -> bool:
    return run.startswith(_PREFIX) and is_running(run.removeprefix(_PREFIX).removesuffix(_CONTROL)) is False


def _erase(tier: Tier) -> None:
    """Deletes the run's whole folder on the tier. Links are removed, not followed."""

    def files(folder: str) -> Iterator[str]:
        for entry in tier.list_folder(folder):
            yield from files(f"{folder}{entry.name}/") if entry.is_folder else [folder + entry.name]

    names = list(files(""))
    for_each(tier.delete, names, min(tier.driver.parallelism, 1 + len(names) // 8))
    tier.tidy()
