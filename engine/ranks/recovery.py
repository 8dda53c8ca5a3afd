"""A restore on all ranks. Rank 0 picks checkpoints as a single process would, and all try each together."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from functools import cache
from typing import Any

from tierctl.engine.locate import open_checkpoint_folder, open_run
from tierctl.engine.ranks.cluster import Cluster
from tierctl.engine.ranks.network import Network
from tierctl.engine.ranks.peers import PeerDriver, peer_tiers
from tierctl.engine.ranks.ranks import Ranks
from tierctl.engine.reader import Reader
from tierctl.engine.resume import Restored, Warn
from tierctl.engine.run import log
from tierctl.errors import Corrupt
from tierctl.policies.load import PolicySource
from tierctl.tiers.layout import spell_numbers
from tierctl.tiers.manifest import Manifest
from tierctl.tiers.tier import Tier

Use = Callable[[Reader], None]
Lead = Callable[[Use, Warn], Restored | None]
Trial = dict[str, Any]
"""A checkpoint to try, and where its parts lie."""


class Recovery:
    """`use` is called on every rank, and must end alike on all: by their last agreement."""

    def __init__(
        self,
        cluster: Cluster,
        ranks: Ranks,
        network: Network,
        what: str,
        source: PolicySource | None,
        use: Use,
    ) -> None:
        self.is_from_source = False
        """Whether the checkpoint that is being tried is the source's."""
        self._cluster = cluster
        self._ranks = ranks
        self._network = network
        self._what = what
        self._source = source
        self._use = use

    def run(self, lead: Lead) -> Restored | None:
        """`lead` is called on rank 0 alone."""
        if self._ranks.size == 1:
            return lead(self._use, lambda warning: log.warning("%s", warning))
        self._cluster.take_stock(self._what)
        outcome = self._lead(lead) if self._ranks.is_first else self._follow()
        for warning in outcome["warnings"]:
            log.warning("%s", warning)
        facts = outcome["restored"]
        return Restored(**facts | {"time": datetime.fromisoformat(facts["time"])}) if facts else None

    def trial_of(self, reader: Reader) -> Trial:
        """Rank 0 holds the leases on the shared tiers for all, so that the others only read there."""
        checkpoint, is_own = reader.checkpoint, reader.tiers[0] in self._cluster.tiers.values()
        shared = reader.secure([tier for tier in reader.tiers if not tier.driver.per_node])
        if is_own and not shared and (lacking := self._cluster.lacking(checkpoint)):
            raise Corrupt(
                f"step {checkpoint.step} cannot be read: none of this job's nodes has what rank "
                f"{spell_numbers(lacking)} wrote{''.join(f'; {fault}' for fault in reader.faults.values())}"
            )
        return {
            "manifest": checkpoint.as_saved().model_dump(mode="json"),
            "holdings": self._cluster.holdings(checkpoint.id) if is_own else None,
            "shared": {name: copy.compression for name, copy in shared.items()},
        }

    def reader_for(self, trial: Trial) -> Reader:
        """For each part: this node's tiers, then those of the nodes that have it, then the shared ones."""
        checkpoint, holdings, node = (
            Manifest.model_validate(trial["manifest"]),
            trial["holdings"],
            self._ranks.node,
        )
        tiers = self._cluster.tiers if holdings is not None else self._tiers_of_source()
        own, shared = (
            [t for t in tiers.values() if t.driver.per_node],
            [tiers[name] for name in trial["shared"]],
        )
        holders = defaultdict(list)
        for other, parts in enumerate(holdings or ()):
            for part in parts:
                holders[part].append(other)

        @cache
        def of_node(other: int) -> list[Tier]:
            return (
                own
                if other == node
                else [*peer_tiers(self._cluster.policy, self._network.clients[other]).values()]
            )

        def route(part: int) -> list[Tier]:
            nodes = [node] if holdings is None else sorted(holders[part], key=lambda other: other != node)
            return [*(tier for other in nodes for tier in of_node(other)), *shared]

        copies = {
            name: checkpoint.model_copy(update={"compression": c}) for name, c in trial["shared"].items()
        }
        first = route(min(self._ranks.rank, len(checkpoint.parts) - 1))
        return Reader(checkpoint, first, mapped=True, route=route, secured=copies)

    def _lead(self, lead: Lead) -> dict[str, Any]:
        warnings: list[str] = []
        restored, failure = None, None
        try:
            restored = lead(self._direct, warnings.append)
        except Exception as error:
            failure = error

        def conclude(_: object) -> dict[str, Any]:
            if failure:
                raise failure
            return {
                "restored": restored and asdict(restored) | {"time": restored.time.isoformat()},
                "warnings": warnings,
            }

        outcome: dict[str, Any] = self._ranks.agree(self._what, decide=conclude)
        return outcome

    def _direct(self, reader: Reader) -> None:
        trial = self.trial_of(reader)
        reader.served.update(self._try(self._ranks.agree(self._what, decide=lambda _: trial)))

    def _follow(self) -> dict[str, Any]:
        while "manifest" in (word := self._ranks.agree(self._what)):
            with suppress(Exception):  # Rank 0 has the same error, and says what comes of it.
                self._try(word)
        outcome: dict[str, Any] = word
        return outcome

    def _try(self, trial: Trial) -> Mapping[str, int]:
        """Returns the bytes that each tier gave, on all nodes together."""
        self.is_from_source = trial["holdings"] is None
        with self._ranks.working(self._what), self.reader_for(trial) as reader:
            self._use(reader)
        reader.warn_of_faults()
        served = Counter[str]()
        for tier in reader.tiers:
            served[tier.driver.tier if isinstance(tier.driver, PeerDriver) else tier.name] += reader.served[
                tier.name
            ]
        total: dict[str, int] = self._ranks.agree(
            self._what, lambda: served, lambda each: sum(map(Counter, each), Counter())
        )
        return total

    def _tiers_of_source(self) -> Mapping[str, Tier]:
        assert self._source is not None
        if single := open_checkpoint_folder(self._source):
            return {single[0].name: single[0]}
        return open_run(self._source).tiers
