"""A folder on a tier for other code to work in. If its job dies, it goes as any unsealed copy does."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.storage.run import Run
from tierctl.errors import Full, TierError
from tierctl.tiers import layout
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.tier import Tier


class Scratch:
    """All ranks get the same path; on a node's tier, each node has a folder of its own there."""

    def __init__(self, run: Run, ranks: RankGroup) -> None:
        self.tier: Tier | None = None
        """None for the system's temporary folder, where the policy has no tier with folders."""
        self.path = Path()
        self._run = run
        self._ranks = ranks
        self._cleanup = ExitStack()

    @property
    def is_per_node(self) -> bool:
        return self.tier is None or self.tier.driver.per_node

    @property
    def is_keeper(self) -> bool:
        return self._ranks.leads_node if self.is_per_node else self._ranks.is_first

    def open(self, what: str, tiers: Sequence[Tier], require_room: Callable[[Tier], None]) -> None:
        """Every rank calls it. Takes the first of these tiers that works and has room on all nodes."""
        failures = []
        id = self._ranks.collective(what, decide=lambda _: layout.scratch_id(secrets.token_hex(4)))
        places: list[Tier | None] = [tier for tier in tiers if isinstance(tier.driver, PosixDriver)]
        for self.tier in places or [None]:
            try:
                self._ranks.collective(what, lambda: self._make(id, require_room))
                return
            except BaseException as error:
                self.close()
                if not isinstance(error, TierError):
                    raise
                failures.append(error)
        raise (Full if all(isinstance(f, Full) for f in failures) else type(failures[-1]))(
            f"no tier has a folder for {what}: {'; '.join(map(str, failures))}"
        )

    def close(self) -> None:
        self._cleanup.close()

    def _make(self, id: str, require_room: Callable[[Tier], None]) -> Any:
        tier = self.tier
        folder = tier.locate(id) if tier else os.path.join(tempfile.gettempdir(), f"tierctl-{id}")
        self.path = Path(folder, layout.FILES)
        if not self.is_keeper:
            return
        if tier is None:
            os.mkdir(folder, 0o700)
            self._cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            self.path.mkdir()
            return
        for leftover in filter(layout.is_scratch, self._run.listing(tier.name).leftovers):
            _remove(tier, leftover)
        require_room(tier)
        self._cleanup.enter_context(tier.writing(id))
        self._cleanup.callback(_remove, tier, id)
        driver = tier.driver
        assert isinstance(driver, PosixDriver)
        tier.watchdog.call(lambda: driver.create_folder(f"{tier.run}/{id}/{layout.FILES}"))


def _remove(tier: Tier, id: str) -> None:
    with suppress(TierError):
        tier.erase(id)
