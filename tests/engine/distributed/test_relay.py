"""One rank of each node uses the store for the others, which go on without it if they must."""

import pytest

from support.ranks import node_policy, outcomes_of, results_of

OPEN = """
    from tierctl.engine.distributed import store
    from tierctl.engine.state.shards.process_group import open_ranks

    def open_group(timeout=60):
        group = open_ranks(timeout)
        group.discover_nodes()
        return group

    def record_requests():
        requests, send = [], store._Connection._send
        store._Connection._send = lambda *call: requests.append(call[2:]) or send(*call)
        return requests

    def gathered(value):
        values = [None] * size
        dist.all_gather_object(values, value)
        return values
"""


def test_a_node_sends_its_entries_together_and_only_one_of_its_ranks_uses_the_store(site):
    node_policy(site, lustre={})
    program = """
    from tierctl.engine.distributed import relay
    from tierctl.engine.distributed.group import PerNode

    relay.status_interval = lambda *_: 5  # No rank is this late, even on a busy machine.
    group = open_group()
    requests = record_requests()
    for _ in range(20):
        assert group.collective("test", lambda: rank, list) == [*range(size)]
    own = group.collective("test", decide=lambda _: PerNode("all", ["a", "b"]))
    assert own == ["all", os.environ["TIERCTL_NODE"]]
    led = group.collective("test", decide=lambda _: PerNode("all", ["a", "b"]), leaders=True)
    assert led == (own if rank in (0, 2) else None)
    result = len(requests), sum(method == "append" and "entries" in key for method, (key, *_) in requests)
    group.leave("is done")
    """
    found = results_of(site, "aabbb", OPEN + program)
    assert found[0][1] == 22 and found[1] == (0, 0)
    *others, relay = sorted(found[2:])
    assert others == [(0, 0)] * 2 and relay[1] == 22


def test_ranks_of_a_node_that_cannot_see_each_others_sockets_use_the_store_themselves(site):
    """As in containers that have one host name and separate network namespaces."""
    node_policy(site, lustre={})
    program = """
    from tierctl.engine.distributed import link

    listen = link.listen
    link.listen = lambda name: listen(f"{name}-{rank}")
    group = open_group()
    result = group.node_ranks, group.collective("test", lambda: rank, list)
    group.leave("is done")
    """
    assert results_of(site, "aaa", OPEN + program) == [([0, 1, 2], [0, 1, 2])] * 3


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
@pytest.mark.parametrize("is_relay", [True, pytest.param(False, marks=pytest.mark.long)])
def test_only_the_rank_that_dies_or_freezes_is_named(site, fault, is_relay):
    node_policy(site, lustre={})
    program = """
    dist.barrier()
    group = open_group(3)
    relays, pids = gathered(bool(group.link._relay)), gathered(os.getpid())
    culprit = relays.index(is_relay, 1)
    if rank == culprit:
        os.kill(os.getpid(), signal.Signals[fault])
    with pytest.raises(tierctl.RankFailed, match=f"^rank {culprit} died or froze"):
        group.collective("test")
    if rank == 0 and fault == "SIGSTOP":
        os.kill(pids[culprit], signal.SIGKILL)
    group.leave("is done")
    result = "named"
    """
    outcomes = outcomes_of(site, "abb", OPEN + program, fault=fault, is_relay=is_relay)
    assert [outcome.result for outcome in outcomes].count("named") == 2, outcomes


def test_ranks_get_the_error_of_a_relay_that_has_failed_and_left(site):
    node_policy(site, lustre={})
    program = """
    group = open_group()
    if rank and group.link._relay:
        with pytest.raises(tierctl.Full), group.working("test"):
            raise tierctl.Full("no room")
        group.leave("has failed")
        dist.barrier()
    else:
        dist.barrier()
        with pytest.raises(tierctl.Full, match="no room"):
            group.collective("test")
        group.leave("is done")
    """
    results_of(site, "abb", OPEN + program)
