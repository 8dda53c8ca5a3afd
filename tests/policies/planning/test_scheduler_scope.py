"""Which actions the mover and each command may take, and on which tiers."""

from dataclasses import replace

import pytest

from support.world import World
from tierctl.policies.planning.actions import Copy, CopyMarks, Delete, Replicate, Sweep
from tierctl.policies.planning.context import Request
from tierctl.policies.planning.scope import Scope

WORLD = World("{host: {}, nvme: {}, lustre: {}, archive: {promote: nightly}, tape: {promote: manual}}")
WORLD.save(1)
POLICY, CHECKPOINT = WORLD.policy, WORLD.find(1)
ID = CHECKPOINT.id
NODE, AUTO, SHARED = "host nvme", "host nvme lustre", "lustre archive tape"
ALL = f"{NODE} {SHARED}"
ACTIONS = {
    "copy": Copy(CHECKPOINT, "", ""),
    "urgent": Copy(CHECKPOINT, "", "", urgent=True),
    "marks": CopyMarks((), ""),
    "urgent_marks": CopyMarks((), "", urgent=True),
    "replicate": Replicate(ID, "", ()),
    "sweep": Sweep(ID, "", ""),
    "delete": Delete(ID, "", ""),
    "for_room": Delete(ID, "", "", for_room=True),
}


def allowed(scope):
    """For each kind of action, the tiers on which the scope allows it."""
    return {
        kind: " ".join(tier for tier in WORLD.tiers if scope.allows(replace(action, tier=tier)))
        for kind, action in ACTIONS.items()
    }


def job(request=None, generation=CHECKPOINT.position.generation, leads=True):
    return Scope.job(POLICY, request or Request(), generation=generation, leads=leads, flush_only=False)


LEADER = {"urgent": ALL, "urgent_marks": ALL, "replicate": ALL}
NO_DELETIONS = {"delete": "", "for_room": ""}
MARKS = {"marks": SHARED, "urgent_marks": SHARED}
CASES = {
    "the leading mover": (job(), AUTO, LEADER),
    "another node's mover": (job(leads=False), NODE, {}),
    "a mover that flushes": (job(Request(flush=ID)), AUTO, LEADER | {"marks": ALL}),
    "before the first save": (job(generation=None), AUTO, LEADER | NO_DELETIONS),
    "when the first save needs memory": (
        job(Request(evict=ID), generation=None),
        AUTO,
        LEADER | {"marks": ALL, "delete": "host", "for_room": "host"},
    ),
    "promote": (Scope.promote(POLICY), AUTO, {}),
    "promote of shares": (Scope.promote(POLICY, shared_only=True), "lustre", {}),
    "prune": (Scope.prune(POLICY), "", {"sweep": ALL, "delete": ALL}),
    "clean": (
        Scope.clean(POLICY, NODE.split()),
        "",
        {"sweep": NODE, "delete": NODE, "marks": "lustre", "urgent_marks": "lustre"},
    ),
    "archive": (Scope.archive(POLICY, []), "archive", MARKS),
    "archive with a pin": (
        Scope.archive(POLICY, [ID]),
        "archive",
        MARKS | {"copy": SHARED, "urgent": SHARED},
    ),
}


@pytest.mark.parametrize(("scope", "usual_tiers", "exceptions"), CASES.values(), ids=CASES)
def test_each_process_may_take_its_own_actions_only(scope, usual_tiers, exceptions):
    assert allowed(scope) == dict.fromkeys(ACTIONS, usual_tiers) | exceptions


def test_single_copies_can_be_left_out_without_touching_other_actions():
    scope, place = Scope.archive(POLICY, [ID]), frozenset([("archive", ID)])
    for change, tiers in (({"skipped_copies": place}, "lustre tape"), ({"only_copies": place}, "archive")):
        assert allowed(replace(scope, **change)) == allowed(scope) | {"copy": tiers, "urgent": tiers}
