"""An open run: the tiers of its policy, and the listing and lookup of its checkpoints."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from functools import partial

from tierctl.engine.storage.visibility import hidden_tiers, jobs_ran_only_elsewhere, should_have_reached_home
from tierctl.engine.storage.weights_only import is_unfinished_first_save, only_weights_left, weights_left
from tierctl.errors import Corrupt, Denied, Error, Full, NotFound, TierError, Unreachable, UsageError
from tierctl.policies.config.fields import suggest
from tierctl.policies.config.load import dump_policy
from tierctl.policies.config.schema import Policy
from tierctl.policies.planning.lineage import LATEST, Lineage, Name, is_latest
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.format.marks import Mark
from tierctl.tiers.inventory import Inventory, Listing
from tierctl.tiers.listing import ManifestCache, list_tier
from tierctl.tiers.locations import Locations
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.deadline import Deadline
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.threads import spawn
from tierctl.tiers.util.urls import without_password

LISTING_TIMEOUT = 5.0
"""How long, in seconds, a job waits for a tier that it can do without."""
_HEAD_START = 1.0
"""For how many seconds the listing of a lower tier waits for those above it."""
_TIME_PER_DOCUMENT = 0.1
"""How many seconds a job waits longer for each manifest or mark that a listing has read."""


class _Unanswered(Unreachable):
    """The tier's listing had not arrived when the caller stopped waiting."""


def is_in_a_run(name: str) -> bool:
    """Whether a folder with an entry of this name is that of a run."""
    return layout.is_id(name) or layout.is_weights_id(name) or name == layout.MARKS


def _wait_while_reading(listing: Future[Listing], tier: Tier, counted: int) -> None:
    """Wait longer for a listing that is late because it has much to read, and not because its tier hangs."""
    while not listing.done() and (new := tier.documents_read - counted):
        counted += new
        wait([listing], new * _TIME_PER_DOCUMENT)


class Run:
    """The tiers of one run. Creating it accesses no storage."""

    is_one_folder = False
    """Whether this is a single checkpoint's folder, in which no lease may be written."""

    def __init__(self, policy: Policy, *, training: bool = False, ad_hoc: bool = False) -> None:
        """With `training`, the tiers that have `training_access: false` are left out.

        An `ad_hoc` policy was generated for a folder or URL. It is not the run's own, and is never stored.
        """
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
        self._ignored: set[str] = set()
        """The per-node tiers that count as empty, since they deny access and no job ran on this node."""
        self._training = training
        self._ad_hoc = ad_hoc
        self._caches = self._new_caches()
        self._late_listings: dict[str, Future[Listing]] = {}
        self._policy_stored = set(self.tiers if ad_hoc else ())

    @property
    def home(self) -> Tier:
        """The tier on which the run's marks are always written."""
        return self.tiers[self.policy.home.name]

    def tier(self, name: str) -> Tier:
        """The tier that a user has named. Raises UsageError if there is none."""
        if name in self.tiers:
            return self.tiers[name]
        if any(tier.name == name for tier in self.policy.tiers):
            raise UsageError(f'tier "{name}" has training_access: false, so only commands can use it')
        raise UsageError(f'the policy has no tier "{name}"; {suggest(name, self.tiers)}')

    def bandwidth(self, *tiers: Tier) -> float | None:
        """The lowest `bandwidth` that the policy gives these tiers, in bytes a second. None if unlimited."""
        return min(filter(None, (self.policy.tier(tier.name).bandwidth for tier in tiers)), default=None)

    def listing(self, tier: str) -> Listing:
        """List one tier."""
        if tier in self._ignored:
            return Listing()
        return list_tier(self.tiers[tier], self.known_marks, self._caches.get(tier))

    def forget_manifests(self) -> None:
        """Make the next listing read every manifest again."""
        self._caches = self._new_caches()

    def require_checkpoints_at_url(self) -> None:
        """Raise NotFound if the run was opened from a URL that holds none. An outage is left to a listing."""
        if self._ad_hoc and "://" in (url := without_password(self.home.locate())):
            with ignoring(TierError, doing=f"looking for a run at {url}"):
                if not any(is_in_a_run(name) for name, _ in self.home.list_folder()):
                    raise NotFound(f"{url} holds no checkpoints; a run's URL is <tier path>/<run>")

    def gather_listings(self, call: str, timeout: float | None = None) -> None:
        """Collect the listings of a job's other nodes. This base class has no other nodes."""

    def list_tiers(
        self,
        timeout: float | None = None,
        only: Iterable[str] | None = None,
        *,
        nightly_timeout: float | None = None,
    ) -> Inventory:
        """List the tiers, or `only` some. A tier that takes longer than `timeout` counts as unreachable.

        A job allows more time for each document that is read, since it must not miss a long history.
        `nightly_timeout` replaces `timeout` for the shared tiers that training does not fill, other than
        home. With it, such a tier is skipped while an earlier call to it has not returned.
        """
        deadlines = {}
        for name in self.tiers if only is None else only:
            settings = self.policy.tier(name)
            limit = timeout
            is_nightly = settings.promote != "auto" and not settings.per_node and name != self.home.name
            if is_nightly and nightly_timeout is not None:
                if self._is_stuck(name):
                    continue
                limit = nightly_timeout
            deadlines[name] = Deadline(limit)
        listings = self._list_in_order(deadlines)
        self.locations.check(listings)
        denied = {name for name, listing in listings.items() if isinstance(listing.error, Denied)}
        if denied and not self._training and jobs_ran_only_elsewhere(self.inventory(listings)):
            self._ignored |= {name for name in denied if self.tiers[name].driver.per_node} - {self.home.name}
        return self.inventory(listings | dict.fromkeys(self._ignored, Listing()))

    def inventory(self, listings: Mapping[str, Listing]) -> Inventory:
        """An inventory of all the policy's tiers. Those without a listing count as unreachable."""

        def unlisted(name: str) -> Listing:
            if name in self.tiers:
                return Listing(error=_Unanswered(f'tier "{name}" has not answered yet'))
            return Listing(error=Unreachable(f'tier "{name}" has training_access: false'))

        return Inventory({t.name: listings.get(t.name) or unlisted(t.name) for t in self.policy.tiers})

    def listed(self, inventory: Inventory) -> list[str]:
        """The tiers that could be read from here."""
        return [name for name in self.tiers if not inventory[name].error and name not in self._ignored]

    def outages(self, inventory: Inventory) -> list[str]:
        """The errors of the tiers that should be reachable, but could not be listed."""
        return [str(inventory[name].error) for name in self.tiers if inventory[name].error]

    def unanswered(self, inventory: Inventory) -> list[str]:
        """The tiers whose listing did not arrive in time."""
        return [name for name in self.tiers if isinstance(inventory[name].error, _Unanswered)]

    def unlisted(self, inventory: Inventory) -> tuple[str, ...]:
        """The tiers on which the run could not be seen, for `Start.unlisted`.

        An empty shared tier is included, since it may not be mounted.
        """
        return tuple(
            name
            for name, listing in inventory.listings.items()
            if listing.error or not (self.policy.tier(name).per_node or listing.marks or listing.copies)
        )

    def is_new(self, inventory: Inventory) -> bool:
        """Whether the run has no checkpoint and no weights, and nothing could be hiding any."""
        unreadable = any(listing.unreadable for listing in inventory.with_weights.listings.values())
        hidden = unreadable or inventory.protected_unsealed or inventory.newer_marks
        if inventory.checkpoints or hidden or self.outages(inventory):
            return False
        weights = weights_left(inventory).values()
        return all(is_unfinished_first_save(self.policy, inventory, each) for each in weights)

    def unreadable(self, inventory: Inventory) -> Iterator[tuple[str, Error]]:
        """Yield (checkpoint, error) for each manifest that is damaged, lost or of a newer format."""
        for listing in inventory.listings.values():
            yield from listing.unreadable.items()
        for tier, id in inventory.protected_unsealed:
            advice = "put it back from a backup, or move the folder away"
            yield id, Corrupt(f"{self.tiers[tier].describe(id)} has lost its manifest; {advice}")

    def lost_pins(self, inventory: Inventory) -> list[str]:
        """Describe the pins without a copy, except those that an outage may hide or a job may still send."""
        if self.outages(inventory):
            return []
        if not hidden_tiers(self.policy, inventory):
            weights = weights_left(inventory)
            return [
                f"{'only the weights are' if pin.checkpoint in weights else 'no copy is'} left of "
                f'{pin.checkpoint}, pinned as "{pin.label}"; "tierctl unpin" gives it up'
                for pin in inventory.lost_pins
            ]
        return [
            f'no copy is visible of {pin.checkpoint}, pinned as "{pin.label}". If the nodes that saved it '
            'still have it, run "tierctl promote" on each; otherwise "tierctl unpin" gives it up'
            for pin in inventory.lost_pins
            if should_have_reached_home(self.policy, inventory, pin.checkpoint)
        ]

    def find(self, inventory: Inventory, name: Name, *, or_weights: bool = False) -> Manifest:
        """Like `resolve`, but it logs a warning if the name selects or skips a diverged checkpoint."""
        found = (self.resolve_or_weights if or_weights else self.resolve)(inventory, name)
        for warning in Lineage(inventory).divergence_warnings(name, found):
            log.warning("%s", warning)
        return found

    def resolve(self, inventory: Inventory, name: Name) -> Manifest:
        """The whole checkpoint with that name.

        It raises NotFound only if no outage or damage could be hiding it.
        """
        found = self.resolve_or_weights(inventory, name)
        if found.is_weights_only:
            absent = only_weights_left(found, inventory.with_weights.holders(found.id))
            raise self._explain_absence(inventory, found.checkpoint_id, absent, has_weights=True)
        return found

    def resolve_or_weights(self, inventory: Inventory, name: Name) -> Manifest:
        """Like `resolve`, but if only a named checkpoint's weights are left, it returns their manifest."""
        inventory.require_known_marks()
        lineage, weights = Lineage(inventory), weights_left(inventory).values()
        try:
            return lineage.find(name, weights)
        except NotFound as error:
            absent = error
        if is_latest(name) and (live := [each for each in weights if lineage.on_line(each.position)]):
            left = only_weights_left(live[-1], inventory.with_weights.holders(live[-1].id))
            absent = NotFound(f'the run has no whole checkpoint that could be "latest": {left}')
        raise self._explain_absence(inventory, name, absent)

    def _explain_absence(
        self, inventory: Inventory, name: Name, absent: NotFound, *, has_weights: bool = False
    ) -> Error:
        """The error for a name without a match: any damage or outage that may hide one, or else `absent`."""
        labelled = {pin.checkpoint for pin in inventory.marks.pins if pin.label == name}
        for id, error in self.unreadable(inventory if is_latest(name) else inventory.with_weights):
            names = LATEST, id, layout.checkpoint_of(id), str(layout.parse_id(id)[0])
            if layout.checkpoint_of(id) in labelled or str(name).lower() in names:
                return error
        if outages := self.outages(inventory):
            visible = absent if has_weights else "no such checkpoint is visible"
            return Unreachable(f"{visible}, but {'; '.join(outages)}")
        if (unreadable := inventory.unreadable_marks) and not has_weights:
            return Corrupt(f"no such checkpoint is known, but {next(iter(unreadable.values()))}")
        why = str(absent)
        if labelled:
            why = f'the label "{name}" is on {max(labelled)}, of which no copy is visible'
        if not self._training and (elsewhere := hidden_tiers(self.policy, inventory)):
            why += f", but {elsewhere}"
        return NotFound(why)

    def sources(self, inventory: Inventory, checkpoint: Manifest, only: str | None = None) -> list[Tier]:
        """The tiers that can supply the checkpoint or its weights, fastest first, or `only` that one."""
        inventory = inventory.with_weights if checkpoint.is_weights_only else inventory
        ids = {checkpoint.id, checkpoint.checkpoint_id}
        names = [name for name, listing in inventory.listings.items() if not ids.isdisjoint(listing.copies)]
        where = ", ".join(inventory.holders(checkpoint.id))
        if only is not None:
            if error := inventory[self.tier(only).name].error:
                raise error
            if only not in names:
                has_weights = layout.weights_id(checkpoint.id) in inventory[only].weights
                what = "only the weights" if has_weights else "no copy"
                raise NotFound(f'tier "{only}" has {what} of step {checkpoint.step}; it is on {where}')
            names = [only]
        if not names:
            raise Unreachable(
                f"step {checkpoint.step} is stored only on {where}, which cannot be reached from here; on a "
                f'machine that can, run "tierctl promote {checkpoint.id} --to {self.policy.home.name}"'
            )
        return [self.tiers[name] for name in names]

    def add_marks(self, marks: Iterable[Mark], also_on: Iterable[str] = ()) -> None:
        """Write marks to the home tier, or raise.

        They are also written to the tiers in `also_on`, in case home is down later. Errors there are ignored.
        """
        marks = list(marks)
        for mark in marks:
            try:
                self.home.add_mark(mark)
            except Full as error:
                advice = '"tierctl prune" and "tierctl rm" need no room'
                raise Full(f"{error}; the home tier is full, and holds the run's marks. {advice}") from None
        for name in {*also_on} - {self.home.name}:
            with ignoring(TierError, doing="copying marks to another tier"):
                for mark in marks:
                    self.tiers[name].add_mark(mark)

    def stores_policy(self, tier: Tier) -> bool:
        """Whether the tier stores the policy. Shared tiers do, and so does a per-node home tier on disk."""
        return not tier.driver.per_node or (tier is self.home and not tier.driver.in_memory)

    def store_policy(self, tier: Tier) -> None:
        """Store the policy on a tier, once.

        The run can then be opened without its YAML file, and later changes to the policy can be detected.
        """
        if tier.name not in self._policy_stored and self.stores_policy(tier):
            tier.write(layout.POLICY, dump_policy(self.policy).encode())
            self._policy_stored.add(tier.name)

    def _new_caches(self) -> dict[str, ManifestCache]:
        return {name: ManifestCache() for name, tier in self.tiers.items() if not tier.driver.per_node}

    def _is_stuck(self, tier: str) -> bool:
        late = self._late_listings.get(tier)
        return self.tiers[tier].watchdog.is_stuck or (late is not None and not late.done())

    def _list_in_order(self, deadlines: Mapping[str, Deadline]) -> dict[str, Listing]:
        """List each tier after those above it, and wait for each until its deadline.

        A copy is sealed on a lower tier before it is deleted from a higher one, so this order misses no
        checkpoint that is moving down. If a tier is slow, the tiers below it are listed without waiting, and
        again if it answers in time.
        """
        started: dict[str, Future[Listing]] = {}
        still_running: dict[str, list[str]] = {}
        head_start = Deadline(_HEAD_START)
        read_before = {name: self.tiers[name].documents_read for name in deadlines}
        for name in deadlines:
            wait(started.values(), head_start.left)
            still_running[name] = [higher for higher, future in started.items() if not future.done()]
            started[name] = spawn(partial(self.listing, name))
        for name, future in started.items():
            wait([future], deadlines[name].left)
            if self._training:
                _wait_while_reading(future, self.tiers[name], read_before[name])
        listings = {name: future.result() for name, future in started.items() if future.done()}
        self._late_listings |= {name: future for name, future in started.items() if name not in listings}
        good = {name for name, listing in listings.items() if not listing.error}
        too_early = [name for name in listings if name in good and good.intersection(still_running[name])]
        again = {name: deadlines[name] for name in too_early if deadlines[name].left != 0}
        if self._training:  # The higher tier may have answered only in its extra time.
            again = {name: again.get(name) or Deadline(_HEAD_START) for name in too_early}
        return listings | self._list_in_order(again) if again else listings
