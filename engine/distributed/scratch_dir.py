"""A temporary folder on a tier, for code that saves or loads through files of its own."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from tierctl.engine.distributed.group import RankGroup
from tierctl.engine.storage.run import Run
from tierctl.errors import Full, TierError
from tierctl.tiers import layout
from tierctl.tiers.drivers.posix import PosixDriver
from tierctl.tiers.tier import Tier
from tierctl.tiers.util.log import ignoring, log


class ScratchDir:
    """A temporary folder with the same path on all ranks. On a per-node tier, each node has its own.

    If the job dies, the folder is deleted later, like any unsealed copy.
    """

    def __init__(self, run: Run, ranks: RankGroup) -> None:
        self.tier: Tier | None = None
        """None if no tier is a file system. The folder is then in the system's temporary directory."""
        self.path = Path()
        self._run = run
        self._ranks = ranks
        self._cleanup = ExitStack()

    @property
    def is_per_node(self) -> bool:
        return self.tier is None or self.tier.driver.per_node

    @property
    def is_owner(self) -> bool:
        """Whether this rank creates and removes the folder."""
        return self._ranks.leads_node if self.is_per_node else self._ranks.is_first

    def open(self, what: str, tiers: Sequence[Tier], require_room: Callable[[Tier], None]) -> None:
        """Creates the folder on the first tier that works and has room on all nodes. All ranks call this."""
        failures = []
        id = self._ranks.collective(what, decide=lambda _: layout.scratch_id(secrets.token_hex(4)))
        candidates: list[Tier | None] = [tier for tier in tiers if isinstance(tier.driver, PosixDriver)]
        for self.tier in candidates or [None]:
            try:
                self._ranks.collective(what, lambda: self._make(id, require_room))
                return
            except BaseException as error:
                self.close()
                if not isinstance(error, TierError):
                    raise
                log.debug("a tier could not create a folder for %s: %s", what, error)
                failures.append(error)
        kind = Full if all(isinstance(failure, Full) for failure in failures) else type(failures[-1])
        raise kind(f"no tier could create a folder for {what}: {'; '.join(map(str, failures))}")

    def close(self) -> None:
        self._cleanup.close()

    def _make(self, id: str, require_room: Callable[[Tier], None]) -> None:
        tier = self.tier
        folder = tier.locate(id) if tier else os.path.join(tempfile.gettempdir(), f"tierctl-{id}")
        self.path = Path(folder, layout.FILES)
        if not self.is_owner:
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
    with ignoring(TierError, doing="removing a scratch folder"):
        tier.erase(id)
