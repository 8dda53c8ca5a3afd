"""Reads the per-node tiers of another node over RPC."""

from typing import Any, NoReturn

from tierctl.engine.distributed.rpc import Client
from tierctl.engine.storage.run import Run
from tierctl.errors import Denied
from tierctl.policies.config.schema import Policy
from tierctl.tiers import layout
from tierctl.tiers.blocks import BLOCK, Buffers
from tierctl.tiers.driver import Driver, Options
from tierctl.tiers.tier import Tier


class PeerServer:
    """Serves the run's files on this node's tiers to other nodes, and refuses every other path."""

    def __init__(self, run: Run) -> None:
        self._tiers = {name: tier for name, tier in run.tiers.items() if tier.driver.per_node}
        self._buffers = Buffers()

    def read(self, tier_name: str, name: str, offset: int, size: int) -> memoryview:
        tier = self._tiers.get(tier_name)
        if not (tier and layout.is_inside(name) and name.startswith(f"{tier.run}/") and 0 <= size <= BLOCK):
            raise Denied(f"{name} is not served to other nodes")
        return tier.open(name.removeprefix(f"{tier.run}/"), self._buffers)(offset, size)


class PeerDriver(Driver):
    """A read-only driver for one tier of a `PeerServer`."""

    per_node = True
    parallelism = 4

    def __init__(self, client: Client, tier: str, path: str) -> None:
        super().__init__(f"{client.address.node}:{path}", Options())
        self.tier = tier
        self._client = client

    def read(self, name: str, offset: int, into: memoryview) -> int:
        done = 0
        while done < len(into):
            piece = into[done : done + BLOCK]
            count = self._client.call("read", self.tier, name, offset + done, len(piece), into=piece)
            done += count
            if count < len(piece):
                break
        return done

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise Denied(f"{self.path} belongs to another node, and can only be read")

    list = write = delete = _refuse


def peer_tiers(policy: Policy, client: Client) -> dict[str, Tier]:
    """Returns another node's tiers, keyed by their names in the policy. That node applies the timeouts."""
    drivers = (PeerDriver(client, tier.name, tier.path) for tier in policy.training_tiers if tier.per_node)
    node = client.address.node
    return {driver.tier: Tier(f"{driver.tier} of {node}", driver, policy.run, None) for driver in drivers}
