"""Restarts a run many times within one process, and counts the files that a call opens.

Most of a real restart's time goes to starting its mover. These jobs call the same code directly.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch

import tierctl
from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.distributed.inventory import Choice, Cluster
from tierctl.engine.mover.compaction import compact
from tierctl.engine.save.generation import GenerationGuard
from tierctl.engine.storage.journal import Event, Journal
from tierctl.engine.storage.run import Run
from tierctl.policies.config.load import PolicySource
from tierctl.policies.planning.lineage import Lineage
from tierctl.tiers import layout
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.format.marks import Finish

ROLLBACK_EVERY = 7
KEPT = 3
"""How many checkpoints each tier keeps. The policy should say the same."""


def new_state() -> dict[str, Any]:
    return {"weight": torch.zeros(256)}


def real_job(policy: PolicySource) -> None:
    """Resumes with a Checkpointer and its mover, and saves one step."""
    with tierctl.Checkpointer(policy) as ckpt:
        restored = ckpt.restore(state := new_state())
        ckpt.save(restored.step + 1 if restored else 1, state)


def restart(policy: PolicySource, times: int, *, compacts: bool = True) -> None:
    """Adds rollbacks, and jobs that crash, are preempted or finish, to a run that has a checkpoint."""
    manager = tierctl.Run(policy)
    run = Run(manager.policy, training=True)
    for count in range(1, times + 1):
        if count % ROLLBACK_EVERY:
            _job(run, (None, "preempted", "finished")[count % 3], compacts)
        else:
            manager.rollback(manager.checkpoints()[1])


def _job(run: Run, outcome: str | None, compacts: bool) -> None:
    """Saves the latest checkpoint's files again, as the next step of a new generation."""
    run.known_marks.clear()
    cluster = Cluster(run, RankGroup(), mock.Mock())
    guard, inventory = GenerationGuard(cluster, RankGroup()), run.list_tiers()
    latest = Lineage(inventory).find("latest")
    guard.restored(Choice(latest, inventory, run.unlisted(inventory)), as_latest=True)
    start, position = guard.next_position(step := latest.step + 1)
    start = start.model_copy(update={"process": f"elsewhere-{start.generation.number}"})
    id = layout.checkpoint_id(step, position)
    files = {
        name: run.home.read(f"{latest.id}/{name}") for name in (layout.record_name(0), layout.tensors_name(0))
    }
    final = id if outcome == "finished" else None
    end = partial(Finish, generation=start.generation, checkpoint=final, outcome=outcome, time=start.time)
    ends = [end(), end(drained=True)] if final else [end()] if outcome else []
    for tier in run.tiers.values():
        for mark in (*inventory.marks_lacking_on(tier.name), start, *ends):
            tier.add_mark(mark)
        for name, content in files.items():
            tier.write(f"{id}/{name}", content)
        tier.seal(latest.model_copy(update={"id": id, "step": step, "line": start.line}))
        for old in sorted(inventory[tier.name].copies, key=lambda id: layout.parse_id(id)[1])[: 1 - KEPT]:
            tier.erase(old)
    journal = Journal(run)
    journal.record(Event(action="save", checkpoint=id, tier=run.home.name))
    journal.flush()
    if compacts:
        compact(run, inventory, leads=True)


def count_calls(call: Callable[[], object]) -> Counter[str]:
    """Counts the files that `call` opens on the tiers, the folders that it lists, and their entries."""
    counts, opened, listed = list[Counter[str]](), PosixDriver.open, PosixDriver.list

    def counting_open(driver: PosixDriver, name: str) -> Any:
        counts.append(Counter(files=1))
        return opened(driver, name)

    def counting_list(driver: PosixDriver, folder: str) -> Any:
        entries = list(listed(driver, folder))
        counts.append(Counter(folders=1, entries=len(entries)))
        return entries

    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(PosixDriver, "open", counting_open))
        patches.enter_context(mock.patch.object(PosixDriver, "list", counting_list))
        call()
    return sum(counts, Counter())
