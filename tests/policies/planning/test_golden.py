"""Runs the doctests in golden/. No tool regenerates them, so that every changed deletion gets reviewed.

A line of a plan gives a copy's fate, step, generation and sequence, local time and reason. A copy
"waits" where it is wanted but has no room.
"""

import doctest
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from support import world
from support.world import GB, Job
from tierctl.errors import Corrupt, NewerFormat
from tierctl.policies.planning.actions import Copy, Delete, Sweep
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.eviction import losses
from tierctl.policies.planning.lineage import Lineage
from tierctl.policies.planning.planner import plan
from tierctl.tiers.layout import is_base_id

GOLDEN = sorted((Path(__file__).parent / "golden").glob("*.txt"))
REQUEST_FIELDS = {"vacate": "evict"}
"""The golden files are a fixed input format. This maps their words to the fields of Request."""


class World(world.World):
    def pile_up(self, steps, **options):
        """Train without a mover, so that the next plan has everything to decide."""
        self.train(steps, with_mover=False, **options)

    def show(self, actor="prune", **words):
        """Print the whole plan as this actor makes it: each copy's fate, and then the copies to make."""
        request = {REQUEST_FIELDS.get(word, word): value for word, value in words.items()}
        seen = self.view(actor)
        planned = plan(self.policy, seen, self.now, Request(**request))
        for tier, listing in seen.listings.items():
            print(f"{tier}{' (unreachable)' if listing.error else ''}")
            actions = [action for action in planned.actions if action.tier == tier]
            going = {action.subject: action for action in actions if isinstance(action, Delete)}
            for copy in sorted(listing.copies.values(), key=lambda copy: copy.position):
                if copy.id in going:
                    self._print("goes", copy, going[copy.id].reason)
                else:
                    self._print("stays", copy, "; ".join(planned.kept[tier, copy.id]))
            for copy in sorted(listing.weights_only.values(), key=lambda copy: copy.position):
                reasons = [going[copy.id].reason] if copy.id in going else planned.kept[tier, copy.id]
                self._print("goes" if copy.id in going else "stays", copy, "; ".join(reasons))
            for id in filter(is_base_id, going):
                print(f"  goes  a base: {going[id].reason}")
            for action in actions:
                if isinstance(action, Copy):
                    self._print("waits" if action.obstacle else "comes", action.checkpoint, action.reason)
                elif isinstance(action, Sweep):
                    print(f"  swept  {action.subject}: {action.reason}")

    def _print(self, fate, checkpoint, reason):
        (generation, _), sequence = checkpoint.position
        name, time = f"g{generation}.{sequence}", checkpoint.time.astimezone(self.zone)
        reason = f"weights only: {reason}" if checkpoint.is_weights_only else reason
        print(f"  {fate:5} {checkpoint.step:5}  {name:6} {time:%a %m-%d %H:%M}  {reason}")


@contextmanager
def machine_in(zone):
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TZ", zone)
            time.tzset()
            yield
    finally:
        time.tzset()


NAMES = {"GB": GB, "losses": losses} | {
    it.__name__: it for it in (World, Job, Lineage, Corrupt, NewerFormat, machine_in)
}


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_the_planner_decides_as_the_golden_plans_say(path):
    result = doctest.testfile(str(path), module_relative=False, globs=NAMES, optionflags=doctest.REPORT_UDIFF)
    assert result.attempted and not result.failed
