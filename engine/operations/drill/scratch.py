"""The scratch run: a policy's tiers under another run's name, and all that a drill does to them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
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
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import for_each

_PREFIX, _CONTROL = "tierctl-drill-", ".control"
_ALL_THAT_FIT = 1000


def scratch_policy(policy: Policy, run: str, every: int) -> Policy:
    """It saves by steps and loses no checkpoint, so that two starts of a script can be compared."""
    data = policy.as_data()
    keeper = _keeper(policy)
    for tier, entry in zip(policy.tiers, data["tiers"], strict=True):
        entry.pop("every", None)
        entry.pop("keep", None)
        if tier.name == keeper:
            entry |= {"keep": {"last": _ALL_THAT_FIT}} if tier.is_memory else {"promote": "auto"}
        if tier.driver_type(tier.path, tier.driver_options).minimum_storage:
            entry.pop("storage_class", None)  # It would be billed for months, and might need a thaw.
    save: dict[str, Any] = {key: getattr(policy.save, key) for key in ("snapshot", "check_finite", "timeout")}
    return Policy.model_validate(data | {"run": run, "save": save | {"every": f"{every} steps"}})


def _keeper(policy: Policy) -> str:
    """The tier that takes every checkpoint."""
    return min(policy.training_tiers, key=lambda tier: tier.is_memory).name


class Scratch:
    """Use it in a `with` block, after which nothing of it is left."""

    def __init__(self, real: Policy, every: int) -> None:
        self.policy = scratch_policy(real, _PREFIX + this_process(), every)
        self._run = Run(self.policy)
        self._watched = Run(self.policy, training=True)
        self._shelf = self._tiers_of(self.policy.run + _CONTROL)[_keeper(real)]
        """Holds the control's checkpoints, where the script does not look."""
        self.outages: dict[str, Error] = {}

    def __enter__(self) -> "Scratch":
        listings = self._run.list_tiers().listings
        self.outages = {name: listing.error for name, listing in listings.items() if listing.error}
        for name in self._watched.tiers:
            if name in self.outages:
                raise self.outages[name]
        for run in self._abandoned() | {self._shelf.run}:
            for tier in self._in_reach(self._tiers_of(run).values()):
                with suppress(TierError):  # It may be another user's.
                    _erase(tier)
        return self

    def __exit__(self, *_: object) -> None:
        for tier in [*self._in_reach(self._run.tiers.values()), self._shelf]:
            try:
                _erase(tier)
            except TierError as error:
                log.warning("%s; the drill's data is left in %s", error, tier.describe(""))

    def saved(self, after: Manifest | None = None) -> dict[int, Manifest]:
        """The last form of each step that the script has saved, in order; `after` it found that one."""
        inventory = self._watched.list_tiers()
        if inventory.shares:
            raise UsageError(
                "the script runs on several nodes, and a drill can stop and clean up only this one; end it "
                f'there, remove the run "{self.policy.run}" from their tiers, and drill on one node'
            )
        return {c.step: c for c in Lineage(inventory).live.values() if not after or c.id != after.id}

    def shelve(self, checkpoints: Iterable[Manifest]) -> None:
        for checkpoint in checkpoints:
            with self.reading(checkpoint) as reader:
                transfer(reader, self._shelf, RateLimiter())

    def wipe(self) -> None:
        for tier in self._in_reach(self._run.tiers.values()):
            _erase(tier)

    def leave_only(self, shelved: Manifest, tier: str) -> None:
        """As if all other tiers were lost. From one that training cannot reach, an operator fetches it."""
        if tier in self.outages:
            raise self.outages[tier]
        self.wipe()
        with self.reading_shelved(shelved) as reader:
            transfer(reader, self._run.tiers[tier], RateLimiter())
        if not self.policy.tier(tier).training_access:
            with CommandContext(self._run) as operator:
                promote(operator, shelved, self.policy.home.name, tier)

    @contextmanager
    def reading(self, checkpoint: Manifest) -> Iterator[Reader]:
        tiers = self._watched.sources(self._watched.list_tiers(), checkpoint)
        with Reader(checkpoint.as_saved(), tiers) as reader:
            yield reader

    def reading_shelved(self, checkpoint: Manifest) -> Reader:
        return Reader(checkpoint.as_saved(), [self._shelf])

    def _tiers_of(self, run: str) -> dict[str, Tier]:
        return Run(self.policy.model_copy(update={"run": run})).tiers

    def _in_reach(self, tiers: Iterable[Tier]) -> list[Tier]:
        return [tier for tier in tiers if tier.name not in self.outages]

    def _abandoned(self) -> set[str]:
        """The runs of drills that were killed on this machine, one of which may have had this process id."""
        names = {self.policy.run}
        for tier in self._in_reach(self._run.tiers.values()):
            with suppress(TierError):
                found = (entry.name for entry in tier.watchdog.call(partial(tier.driver.list, "")))
                names |= set(filter(_is_abandoned, found))
        return names


def _is_abandoned(run: str) -> bool:
    return run.startswith(_PREFIX) and is_running(run.removeprefix(_PREFIX).removesuffix(_CONTROL)) is False


def _erase(tier: Tier) -> None:
    """The run's whole folder. Links are removed, not followed."""

    def files(folder: str) -> Iterator[str]:
        for entry in tier.list_folder(folder):
            yield from files(f"{folder}{entry.name}/") if entry.is_folder else [folder + entry.name]

    names = list(files(""))
    for_each(tier.delete, names, min(tier.driver.parallelism, 1 + len(names) // 8))
    tier.tidy()
