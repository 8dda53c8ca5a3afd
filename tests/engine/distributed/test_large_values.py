"""Large values reach every node through its parent, or else through the store."""

import json
from contextlib import ExitStack

import pytest
import torch.distributed as dist

from support.ranks import node_policy, results_of
from tierctl.engine.distributed.large_values import LargeValueTree
from tierctl.engine.distributed.rpc import Address, Client, Server, listen
from tierctl.engine.distributed.store import Store
from tierctl.errors import RankFailed

VALUE = list(range(5000))


@pytest.fixture
def chain():
    """Three nodes, each the parent of the next, with their servers and their store."""
    keys, nodes, servers = dist.HashStore(), [], []
    with ExitStack() as stack:
        for number in range(3):
            nodes.append(node := LargeValueTree(Store(keys, "", 10)))
            if servers:
                node.source = Client(Address(str(number - 1), "127.0.0.1", servers[-1].port, "secret"), 10)
            servers.append(Server(listen("127.0.0.1"), "secret", node.methods))
            stack.callback(servers[-1].close)
        yield nodes, servers, keys


def test_a_value_passes_through_a_parent_that_has_not_fetched_it(chain):
    (first, _, last), _, keys = chain
    ticket = first.offer("topic", VALUE)
    assert len(json.dumps(ticket)) < 100
    assert keys.delete_key(f"topic/{ticket['held'][1]}")
    assert last.fetch(ticket) == VALUE


def test_a_node_whose_parent_is_gone_reads_the_store(chain):
    (first, _, last), servers, _ = chain
    servers[1].close()
    assert last.fetch(first.offer("topic", VALUE)) == VALUE


def test_a_new_value_replaces_the_last_of_its_topic(chain):
    (first, _, last), _, keys = chain
    old = first.offer("topic", VALUE)
    assert last.fetch(old) == VALUE
    assert last.fetch(first.offer("topic", VALUE[::-1])) == VALUE[::-1]
    assert keys.num_keys() == 1
    with pytest.raises(RankFailed, match="no longer has the topic"):
        last.fetch(old)


@pytest.mark.slow
def test_a_job_with_a_tree_saves_and_restores_from_other_nodes_at_another_layout(site):
    node_policy(site, nvme={}, lustre={})
    program = """
    import pathlib

    from tierctl.engine.distributed import large_values, network

    large_values.FAN_OUT = network.FAN_OUT = 1
    large_values._MAX_INLINE = 0
    whole = torch.arange(16.0).reshape(4, 4)
    column = torch.zeros(4, 1)
    with tierctl.Checkpointer(policy) as ckpt:
        assert isinstance(ckpt._runtime.group.large_values, large_values.LargeValueTree)
        handle = ckpt.save(1, {"w": tierctl.Shard(whole[rank : rank + 1].clone(), (4, 4), (rank, 0))})
        handle.wait()
        assert len(list(pathlib.Path(lustre).glob("*/step-*/manifest.json"))) == 1
        assert ckpt.restore({"w": tierctl.Shard(column, (4, 4), (0, rank))}).tier == "nvme"
    result = column.flatten().tolist()
    """
    results = results_of(site, "abcb", program, lustre=str(site.root("lustre")))
    assert results == [[rank + 4.0 * row for row in range(4)] for rank in range(4)]
