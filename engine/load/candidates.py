"""Chooses the checkpoints that a restore tries, and decides what follows when one cannot be read."""

import time
from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import NamedTuple

from tierctl.engine.load.weights import WeightsFilter
from tierctl.engine.storage.run import LISTING_TIMEOUT, Run
from tierctl.engine.storage.thaw import start_thaw
from tierctl.engine.storage.visibility import hidden_tiers
from tierctl.engine.storage.weights_only import weights_left
from tierctl.errors import Corrupt, Error, Frozen, Missing, NewerFormat, NotFound, TierError, Unreachable
from tierctl.policies.config.units import format_duration
from tierctl.policies.planning.generations import newest_start
from tierctl.policies.planning.lineage import Lineage, Name, is_latest
from tierctl.tiers import layout
from tierctl.tiers.format.manifest import Manifest
from tierctl.tiers.inventory import Inventory
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.backoff import Backoff
from tierctl.tiers.util.log import ignoring, log
from tierctl.tiers.util.urls import without_password

_FALLBACKS_COMPARED = 2
_MAX_RELISTINGS = 7
_OUTAGE_BACKOFF = Backoff(first=0.1, longest=5.0)


class NewRun(NotFound):
    """The run has no checkpoint, and no outage or other fault could be hiding one."""


class LoadOptions(NamedTuple):
    """How a restore treats the tiers."""

    tier: str | None = None
    """Read from this tier alone."""
    prefers_thaw: bool = False
    """Thaw a frozen copy that would repair a damaged one, instead of falling back to an older checkpoint."""
    waits_for_tiers: bool = False
    """For "latest", wait for an unreachable shared tier, up to its `timeout`, before giving up."""


class Candidate(NamedTuple):
    """A checkpoint or its weights, with the tiers to read it from, fastest first."""

    checkpoint: Manifest
    tiers: list[Tier]


class Rejection(NamedTuple):
    """Why a candidate could not be read, on all ranks together."""

    candidate: Candidate
    error: Error
    is_only_frozen: bool = False
    """Whether every copy that failed did so because it is frozen."""
    unreachable: frozenset[str] = frozenset()
    """The tiers that were listed but could not be read, and whose copy may therefore be intact."""


class Candidates:
    """Supplies the checkpoints to try for a name, one at a time. Only rank 0 uses it.

    For "latest", it supplies every checkpoint on the live line: healthy before diverged, and then newest
    first. Any other name has a single candidate.
    """

    def __init__(self, run: Run, name: Name, options: LoadOptions, weights: WeightsFilter | None) -> None:
        self.inventory = Inventory({})
        self._run = run
        self._name = name
        self._options = options
        self._weights = weights
        self._needed_whole: set[str] = set()
        """The checkpoints whose weights turned out to be less than the target needs."""
        self._rejected: dict[str, Rejection] = {}
        self._must_list = True
        self._relistings = 0
        self._waits_for_nightly = options.tier is not None
        self._began = time.monotonic()
        self._outage_retries = 0

    def next(self) -> Candidate | None:
        """Returns the next candidate, or None if the tiers must be listed again. Raises if none is left."""
        if self._must_list:
            nightly = None if self._waits_for_nightly else LISTING_TIMEOUT
            self.inventory = self._run.list_tiers(nightly_timeout=nightly)
            self._must_list = False
        elif self._rejected and self._wait_for_nightly():
            return None
        try:
            return self._choose()
        except (NotFound, Corrupt, TierError) as error:
            if self._wait_for_nightly() or (isinstance(error, Unreachable) and self._wait_for_tiers()):
                log.debug("listing the tiers again for a restore: %s", error)
                return None
            raise

    def reject(self, rejection: Rejection) -> bool:
        """Records a failure. Returns whether the tiers must be listed again before the next candidate."""
        candidate = rejection.candidate
        log.debug("a restore could not read %s: %s", candidate.checkpoint.id, rejection.error)
        may_have_moved = isinstance(rejection.error, Missing) and self._relistings < _MAX_RELISTINGS
        if may_have_moved and not _is_still_shared(candidate):
            # A mover has deleted the listed copies, so there are now others, or a newer checkpoint.
            self._relistings += 1
            self._must_list = True
        else:
            self._rejected[candidate.checkpoint.id] = rejection
        return self._must_list

    def try_whole(self, weights: Manifest) -> bool:
        """Makes the whole checkpoint the next candidate in place of its weights, if there is one."""
        if self._run.is_one_folder or weights.checkpoint_id not in self.inventory.checkpoints:
            return False
        self._needed_whole.add(weights.checkpoint_id)
        return True

    def same_base(self, candidate: Candidate) -> dict[Tier, str]:
        """For the tiers that lack the candidate but have its base, the id of a copy that needs that base."""
        base, listings = candidate.checkpoint.base, self.inventory.with_weights.listings
        if base is None or self._options.tier is not None:
            return {}
        others = (tier for tier in self._run.tiers.values() if tier not in candidate.tiers)
        copies = ((tier, copy) for tier in others for copy in listings[tier.name].copies.values())
        return {tier: copy.id for tier, copy in copies if copy.base == base}

    def has_fallback_of_other_size(self, checkpoint: Manifest) -> bool:
        """Whether the next candidates' tensors differ in size from this one's, as after a change to a model.

        It looks only a few ahead, since a run may keep a checkpoint from before the change for months.
        """
        fallbacks = dropwhile(lambda other: other.position != checkpoint.position, self._in_order())
        return len(set(map(_data_bytes, islice(fallbacks, 1 + _FALLBACKS_COMPARED)))) > 1

    def unlisted(self) -> tuple[str, ...]:
        """The tiers that could be hiding a later checkpoint, or an intact copy of a rejected one."""
        failed = (tier for rejection in self._rejected.values() for tier in sorted(rejection.unreachable))
        return tuple(dict.fromkeys([*self._run.unlisted(self.inventory), *failed]))

    def warnings(self, used: Manifest) -> list[str]:
        """The warnings for a restore of `used`: divergence, later work that is lost, and outages."""
        lineage = Lineage(self.inventory)
        found = lineage.divergence_warnings(self._name, used)
        if is_latest(self._name):
            losses = [*self._passed_over(used), *self._later_weights(used)]
            found += [f"{loss}; using step {used.step}" for loss in losses]
            for error in self.inventory.unreadable_marks.values():
                found.append(f"{error}; unless that is a rollback, step {used.step} is the latest")
            for outage in self._run.outages(self.inventory):
                found.append(f"{outage}; step {used.step} is the latest on the other tiers")
            found += [*self._empty_home_warning(used), *lineage.conflicts()]
        return found

    def _choose(self) -> Candidate:
        """The first checkpoint that has not failed yet, or that has got a new copy since it failed."""
        run, inventory, only = self._run, self.inventory, self._options.tier
        for checkpoint in map(self._to_read, self._in_order()):
            for unreadable in self._unreadable_after(checkpoint) if is_latest(self._name) else ():
                if isinstance(unreadable, NewerFormat):
                    raise unreadable
            try:
                candidate = Candidate(checkpoint, run.sources(inventory, checkpoint, only))
            except TierError as error:
                if inventory.sources(checkpoint.id) or not run.outages(inventory):
                    raise  # This is not an outage. A fallback would skip work that a command can fetch.
                self._rejected[checkpoint.id] = Rejection(Candidate(checkpoint, []), error)
                continue
            rejection = self._rejected.get(checkpoint.id)
            if not (rejection and set(candidate.tiers) <= set(rejection.candidate.tiers)):
                self._rejected.pop(checkpoint.id, None)
                if is_latest(self._name) and only is None:
                    self._require_no_later_one_hidden(candidate)
                return candidate
            wants_thaw = rejection.is_only_frozen or self._options.prefers_thaw
            if isinstance(rejection.error, Frozen) and wants_thaw:
                break  # A thaw brings the checkpoint back, so an older one would only lose work.
        raise self._final_error()

    def _in_order(self) -> list[Manifest]:
        """All checkpoints that the name could resolve to, the best first."""
        may_be_weights = self._weights is not None and not is_latest(self._name)
        resolve = self._run.resolve_or_weights if may_be_weights else self._run.resolve
        try:
            first = resolve(self.inventory, self._name)
        except NotFound as error:
            if self._run.is_new(self.inventory):
                raise NewRun(str(error)) from None
            raise
        if not is_latest(self._name):
            return [first]
        live = list(Lineage(self.inventory).live.values())
        live.sort(key=lambda checkpoint: (not checkpoint.diverged, checkpoint.position), reverse=True)
        if self._options.tier is None:
            return live
        there = self.inventory.with_weights[self._run.tier(self._options.tier).name].copies
        return [checkpoint for checkpoint in live if self._to_read(checkpoint).id in there] or [first]

    def _to_read(self, checkpoint: Manifest) -> Manifest:
        """The checkpoint's weights if those may be all that the target needs, and else the checkpoint."""
        if not (self._weights and checkpoint.weights and self._weights(checkpoint.weights.paths)):
            return checkpoint
        if self._run.is_one_folder or checkpoint.id in self._needed_whole:
            return checkpoint
        id, inventory = layout.weights_id(checkpoint.id), self.inventory.with_weights
        is_damaged = any(id in listing.unreadable for listing in inventory.listings.values())
        is_usable = inventory.sources(id) and not (is_damaged and inventory.sources(checkpoint.id))
        return inventory.checkpoints[id] if is_usable else checkpoint

    def _final_error(self) -> Error:
        """The error for a restore with nothing left to try. Starts the thaw of a frozen candidate."""
        for candidate, error, *_ in self._rejected.values():
            if isinstance(error, Frozen):
                return start_thaw(candidate.checkpoint, candidate.tiers, error)
        failures = [rejection.error for rejection in self._rejected.values()]
        outages = self._run.outages(self.inventory)
        if len(failures) == 1 and not outages:
            return failures[0]
        causes = "; ".join([*map(str, failures[:5]), *outages])
        return (Unreachable if outages else type(failures[0]))(f"no checkpoint can be restored: {causes}")

    # Outages

    def _shared_outages(self) -> dict[str, Error]:
        """The shared tiers, other than nightly ones, that could not be listed or read."""
        failed = {tier: r.error for r in self._rejected.values() for tier in r.unreachable}
        tiers = (t for t in self._run.policy.tiers if t.name in self._run.tiers)
        shared = (t.name for t in tiers if not t.per_node and t.promote != "nightly")
        return {name: error for name in shared if (error := self.inventory[name].error or failed.get(name))}

    def _require_no_later_one_hidden(self, candidate: Candidate) -> None:
        """Raises if a shared tier that is down may well have a later checkpoint.

        Checkpoints move from faster tiers to slower ones. So it raises if the tier that is down is faster
        than every tier with this checkpoint, or is the home tier while there is a sign of a later checkpoint.
        """
        order, home = list(self.inventory.listings), self._run.home.name
        checkpoint, fastest = candidate.checkpoint, order.index(candidate.tiers[0].name)
        for tier, error in self._shared_outages().items():
            is_home_down = tier == home and self.inventory[home].error
            if order.index(tier) < fastest or (is_home_down and self._is_known_to_be_behind(checkpoint)):
                raise Unreachable(
                    f'{error}; step {checkpoint.step} on tier "{order[fastest]}" may be far behind what tier '
                    f'"{tier}" has, so it is not taken for the latest. Try again once that tier is back, or '
                    f"name the older checkpoint on purpose: checkpoint={checkpoint.step} in Python, or "
                    f"{checkpoint.step} as a command's argument"
                )

    def _empty_home_warning(self, used: Manifest) -> Iterator[str]:
        """Yields a warning if the home tier has no files of the run, although a slower tier has `used`."""
        home, order = self._run.home, list(self.inventory.listings)
        listing, fastest = self.inventory[home.name], self._run.sources(self.inventory, used)[0].name
        is_empty = not (listing.error or listing.marks or listing.copies or listing.unreadable)
        if is_empty and self._options.tier is None and order.index(home.name) < order.index(fastest):
            yield (
                f'tier "{home.name}" has nothing of the run in {without_password(home.locate())}, so step '
                f'{used.step} on tier "{fastest}" counts as the latest. If that path is mistyped or not '
                "mounted, later checkpoints may be hidden: stop, and correct it"
            )

    def _is_known_to_be_behind(self, checkpoint: Manifest) -> bool:
        """Whether the checkpoint is diverged, is a fallback, or is older than a job on other nodes."""
        start, latest = newest_start(self.inventory), Lineage(self.inventory).latest or checkpoint
        is_later_job = start and start.by == "job" and start.generation > latest.position.generation
        elsewhere = hidden_tiers(self._run.policy, self.inventory) if is_later_job else None
        ran_elsewhere = elsewhere is not None and not elsewhere.is_on_job_node
        return ran_elsewhere or bool(checkpoint.diverged) or any(self._passed_over(checkpoint))

    def _wait_for_tiers(self) -> bool:
        """Pauses and returns True while a shared tier is down and its `timeout` has not run out."""
        down = {name: e for name, e in self._shared_outages().items() if isinstance(e, Unreachable)}
        timeout = max((self._run.policy.tier(name).timeout for name in down), default=0.0)
        left = self._began + timeout - time.monotonic()
        if left <= 0 or not (self._options.waits_for_tiers and is_latest(self._name)):
            return False
        if not self._outage_retries:
            log.warning("%s; waiting up to %s for it", next(iter(down.values())), format_duration(timeout))
        time.sleep(min(_OUTAGE_BACKOFF.delay(self._outage_retries), left))
        self._outage_retries += 1
        self._rejected = {id: each for id, each in self._rejected.items() if not each.unreachable}
        self._must_list = True
        return True

    def _wait_for_nightly(self) -> bool:
        """Makes the next listing wait for a nightly tier that was too slow. Returns True the first time."""
        if self._waits_for_nightly or not self._run.unanswered(self.inventory):
            return False
        self._waits_for_nightly = self._must_list = True
        return True

    # What a fallback loses

    def _passed_over(self, used: Manifest) -> Iterator[str]:
        """Describes the later checkpoints that cannot be restored."""
        inventory, lineage = self.inventory, Lineage(self.inventory)
        failures = (rejection.error for rejection in self._rejected.values())
        for error in [*self._unreadable_after(used), *failures]:
            advice = '; "tierctl verify --thaw" starts the thaw that would repair it'
            yield f"{error}{advice if isinstance(error, Frozen) else ''}"
        ends = inventory.marks.finishes_since(used.position.generation)
        for id in {end.checkpoint for end in ends} - {None, *inventory.checkpoints}:
            step, position = layout.parse_id(str(id))
            if position > used.position and lineage.on_line(position):
                yield f"a job ended with step {step}, of which no copy is visible from this node"

    def _later_weights(self, used: Manifest) -> list[str]:
        """Describes the newest later checkpoint that is left only as weights, as after a node's loss."""
        lineage = Lineage(self.inventory)
        live = (each for each in weights_left(self.inventory).values() if lineage.on_line(each.position))
        later = [each.step for each in live if each.position > used.position and not each.diverged]
        return [f"the run had reached step {step}, but only its weights are visible" for step in later[-1:]]

    def _unreadable_after(self, checkpoint: Manifest) -> list[Error]:
        """The errors of the unreadable manifests on the live line, from this checkpoint on."""
        lineage, listings = Lineage(self.inventory), self.inventory.listings.values()
        found = ((layout.parse_id(id)[1], e) for listing in listings for id, e in listing.unreadable.items())
        return [e for position, e in found if position >= checkpoint.position and lineage.on_line(position)]


def _is_still_shared(candidate: Candidate) -> bool:
    """Whether a shared tier still has the copy that a rank could not find. Relisting would not help then."""
    with ignoring(Error, doing="looking for a copy that a rank could not find"):
        return any(tier.has(candidate.checkpoint.id) for tier in candidate.tiers if not tier.driver.per_node)
    return False


def _data_bytes(checkpoint: Manifest) -> int:
    """The size without the records, whose length varies from one save to the next."""
    return checkpoint.bytes - sum(record.size for record in checkpoint.parts)
