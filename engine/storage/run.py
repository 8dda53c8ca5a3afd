"""A run's tiers, opened from its policy."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from time import monotonic

from tierctl.engine.storage.visibility import is_outsider, is_overdue_at_home, out_of_sight
from tierctl.errors import Corrupt, Denied, Error, Full, NotFound, TierError, Unreachable, UsageError
from tierctl.policies.config.fields import suggest
from tierctl.policies.config.load import dump_policy
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.lineage import LATEST, Lineage, Name
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.listing import KnownCopies, list_tier
from tierctl.tiers.locations import Locations
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import log
from tierctl.tiers.util.threads import spawn

LISTING_TIMEOUT = 5.0
"""How long, in seconds, a job waits for a tier that it can do without."""
_HEAD_START = 1.0


class _Unanswered(Unreachable):
    """The tier's listing had not come when the caller stopped waiting."""


class Run:
    """Opening touches no storage. With `training`, the tiers that training cannot reach stay shut."""

    is_one_folder = False
    """Whether this is a single checkpoint's folder, in which no lease may be written."""

    def __init__(self, policy: Policy, *, training: bool = False, improvised: bool = False) -> None:
        """An `improvised` policy is not the run's own, and is never stored."""
        self.policy = policy
        self.tiers = {
            tier.name: Tier(
                tier.name,
                tier.driver_type(tier.path, tier.driver_options),
                policy.run,
                None if tier.is_memory else tier.timeout,
                None if tier.compress == "none" else tier.compress,
                policy.regions_for(tier),
            )
            for tier in (policy.training_tiers if training else policy.tiers)
        }
        self.locations = Locations(self.tiers)
        self.known_marks: dict[str, Mark] = {}
        self.foreign: set[str] = set()
        """The node tiers that a command may not enter, on a machine where the run has had no job."""
        self._training = training
        self._known_copies = {name: KnownCopies() for name, t in self.tiers.items() if not t.driver.per_node}
        self._overdue: dict[str, Future[Listing]] = {}
        self._policy_stored = set(self.tiers if improvised else ())

    @property
    def home(self) -> Tier:
        return self.tiers[self.policy.home.name]

    def tier(self, name: str) -> Tier:
        if name in self.tiers:
            return self.tiers[name]
        if any(tier.name == name for tier in self.policy.tiers):
            raise UsageError(f'tier "{name}" has training_access: false, so only commands can use it')
        raise UsageError(f'the policy has no tier "{name}"; {suggest(name, self.tiers)}')

    def bandwidth(self, *tiers: Tier) -> float | None:
        """The lowest `bandwidth` that the policy gives these tiers, in bytes a second. None if unlimited."""
        return min(filter(None, (self.policy.tier(tier.name).bandwidth for tier in tiers)), default=None)

    def listing(self, tier: str) -> Listing:
        if tier in self.foreign:
            return Listing()
        return list_tier(self.tiers[tier], self.known_marks, self._known_copies.get(tier))

    def gather_listings(self, call: str, timeout: float | None = None) -> None:
        """Collects what the other nodes of a job have. A run that is opened by itself knows of none."""

    def list_tiers(
        self,
        timeout: float | None = None,
        only: Iterable[str] | None = None,
        *,
        nightly_timeout: float | None = None,
    ) -> Inventory:
        """Lists the tiers. One that takes longer than `timeout` counts as unreachable.

        With `nightly_timeout`, the shared tiers that training does not fill, other than home, get only
        that long, and no time at all while an earlier call to them is still unanswered.
        """
        ends: dict[str, float | None] = {}
        for name in self.tiers if only is None else only:
            settings, limit = self.policy.tier(name), timeout
            is_nightly = settings.promote != "auto" and not settings.per_node and name != self.home.name
            if is_nightly and nightly_timeout is not None:
                if self._is_stuck(name):
                    continue
                limit = nightly_timeout
            ends[name] = None if limit is None else monotonic() + limit
        listings = self._list_in_order(ends)
        self.locations.check(listings)
        closed = {name for name, listing in listings.items() if isinstance(listing.error, Denied)}
        if closed and not self._training and is_outsider(self.inventory(listings)):
            self.foreign |= {name for name in closed if self.tiers[name].driver.per_node} - {self.home.name}
        return self.inventory(listings | dict.fromkeys(self.foreign, Listing()))

    def inventory(self, listings: Mapping[str, Listing]) -> Inventory:
        def unlisted(name: str) -> Listing:
            if name in self.tiers:
                return Listing(error=_Unanswered(f'tier "{name}" has not answered yet'))
            return Listing(error=Unreachable(f'tier "{name}" has training_access: false'))

        return Inventory({t.name: listings.get(t.name) or unlisted(t.name) for t in self.policy.tiers})

    def listed(self, inventory: Inventory) -> list[str]:
        """The tiers that could be read from here."""
        return [name for name in self.tiers if not inventory[name].error and name not in self.foreign]

    def outages(self, inventory: Inventory) -> list[str]:
        """Why tiers that should be in reach could not be listed."""
        return [str(inventory[name].error) for name in self.tiers if inventory[name].error]

    def unanswered(self, inventory: Inventory) -> list[str]:
        """The tiers that a survey did not wait for."""
        return [name for name in self.tiers if isinstance(inventory[name].error, _Unanswered)]

    def unlisted(self, inventory: Inventory) -> tuple[str, ...]:
        """For `Start.unlisted`. A shared tier with no trace of the run counts: it may not be mounted."""
        return tuple(
            name
            for name, listing in inventory.listings.items()
            if listing.error or not (self.policy.tier(name).per_node or listing.marks or listing.copies)
        )

    def is_new(self, inventory: Inventory) -> bool:
        """Whether the run has no checkpoint, and nothing could be hiding one."""
        unreadable = any(listing.unreadable for listing in inventory.listings.values())
        hidden = unreadable or inventory.remains or inventory.newer_marks or self.outages(inventory)
        return not (inventory.checkpoints or hidden)

    def unreadable(self, inventory: Inventory) -> Iterator[tuple[str, Error]]:
        """The checkpoints whose manifest is damaged, of a newer format, or lost."""
        for listing in inventory.listings.values():
            yield from listing.unreadable.items()
        for tier, id in inventory.remains:
            advice = "put it back from a backup, or move the folder away"
            yield id, Corrupt(f"{self.tiers[tier].describe(id)} has lost its manifest; {advice}")

    def lost_pins(self, inventory: Inventory) -> list[str]:
        """Describes the pins without a copy, except those that an outage may hide or a job may still send."""
        if self.outages(inventory):
            return []
        if not out_of_sight(self.policy, inventory):
            return [
                f'no copy is left of {pin.checkpoint}, pinned as "{pin.label}"; "tierctl unpin" gives it up'
                for pin in inventory.lost_pins
            ]
        return [
            f'no copy is in sight of {pin.checkpoint}, pinned as "{pin.label}". If the nodes that saved it '
            'still have it, run "tierctl promote" on each; otherwise "tierctl unpin" gives it up'
            for pin in inventory.lost_pins
            if is_overdue_at_home(self.policy, inventory, pin.checkpoint)
        ]

    def find(self, inventory: Inventory, name: Name) -> Manifest:
        """Like `resolve`, with a warning where the name meets a diverged checkpoint."""
        found = self.resolve(inventory, name)
        for warning in Lineage(inventory).divergence_warnings(name, found):
            log.warning("%s", warning)
        return found

    def resolve(self, inventory: Inventory, name: Name) -> Manifest:
        """The checkpoint of that name. Says that there is none only where it cannot be hiding."""
        inventory.require_known_marks()
        try:
            return Lineage(inventory).find(name)
        except NotFound as absent:
            labelled = {pin.checkpoint for pin in inventory.marks.pins if pin.label == name}
            for id, error in self.unreadable(inventory):
                if id in labelled or str(name).lower() in (LATEST, id, str(layout.parse_id(id)[0])):
                    raise error from None
            if outages := self.outages(inventory):
                raise Unreachable(f"no such checkpoint is in sight, but {'; '.join(outages)}") from None
            if unreadable := inventory.unreadable_marks:
                raise Corrupt(f"no such checkpoint is known, but {next(iter(unreadable.values()))}") from None
            why = str(absent)
            if labelled:
                why = f'the label "{name}" is on {max(labelled)}, of which no copy is in sight'
            if not self._training and (unseen := out_of_sight(self.policy, inventory)):
                why += f", but {unseen}"
            raise NotFound(why) from None

    def sources(self, inventory: Inventory, checkpoint: Manifest, only: str | None = None) -> list[Tier]:
        """Where to read it from, fastest first."""
        names, where = inventory.sources(checkpoint.id), ", ".join(inventory.holders(checkpoint.id))
        if only is not None:
            if error := inventory[self.tier(only).name].error:
                raise error
            if only not in names:
                raise NotFound(f'tier "{only}" has no copy of step {checkpoint.step}; it is on {where}')
            names = [only]
        if not names:
            raise Unreachable(
                f"step {checkpoint.step} lies only on {where}, out of reach from here; where that can be "
                f'reached, run "tierctl promote {checkpoint.id} --to {self.policy.home.name}"'
            )
        return [self.tiers[name] for name in names]

    def add_marks(self, marks: Iterable[Mark], also_on: Iterable[str] = ()) -> None:
        """On home, or it fails. The other tiers get them too, for the day that home is down."""
        marks = list(marks)
        for mark in marks:
            try:
                self.home.add_mark(mark)
            except Full as error:
                advice = '"tierctl prune" and "tierctl rm" need no room'
                raise Full(f"{error}; the home tier is full, and holds the run's marks. {advice}") from None
        for name in {*also_on} - {self.home.name}:
            with suppress(TierError):
                for mark in marks:
                    self.tiers[name].add_mark(mark)

    def stores_policy(self, tier: Tier) -> bool:
        """Each shared tier does; and in a run without one, the home disk."""
        return not tier.driver.per_node or (tier is self.home and not tier.driver.in_memory)

    def store_policy(self, tier: Tier) -> None:
        """So that the tier can be read when the YAML file is gone, and a change of the rules shows."""
        if tier.name not in self._policy_stored and self.stores_policy(tier):
            tier.write(layout.POLICY, dump_policy(self.policy).encode())
            self._policy_stored.add(tier.name)

    def _is_stuck(self, tier: str) -> bool:
        overdue = self._overdue.get(tier)
        return self.tiers[tier].watchdog.is_stuck or (overdue is not None and not overdue.done())

    def _list_in_order(self, ends: Mapping[str, float | None]) -> dict[str, Listing]:
        """Lists each tier after those above it, and waits for each until its monotonic time in `ends`.

        A copy is sealed on a lower tier before it is deleted from a higher one, so this order misses
        no checkpoint that is moving down. Behind a slow tier the others start anyway, and are listed
        again if it does answer.
        """

        def left(name: str) -> float | None:
            return None if (end := ends[name]) is None else max(0.0, end - monotonic())

        started: dict[str, Future[Listing]] = {}
        overtaken: dict[str, list[str]] = {}
        head_start = monotonic() + _HEAD_START
        for name in ends:
            wait(started.values(), max(0.0, head_start - monotonic()))
            overtaken[name] = [higher for higher, future in started.items() if not future.done()]
            started[name] = spawn(partial(self.listing, name))
        for name, future in started.items():
            wait([future], left(name))
        listings = {name: future.result() for name, future in started.items() if future.done()}
        self._overdue |= {name: future for name, future in started.items() if name not in listings}
        good = [name for name, listing in listings.items() if not listing.error]
        early = [name for name in good if left(name) != 0 and any(t in good for t in overtaken[name])]
        return listings | self._list_in_order({name: ends[name] for name in early}) if early else listings
