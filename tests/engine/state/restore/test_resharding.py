"""Tensors come back whole on any other mesh, and only what a rank needs is read."""

import pytest
from hypothesis import strategies as st

import tierctl
from support.meshes import Case, Spec, assembled, whole_of
from support.ranks import node_policy, results_of
from support.regions import examples
from support.training import assert_same, bits

pytestmark = pytest.mark.slow

MIB = 1 << 20
MESHES = {1: [(1,)], 2: [(2,), (1, 2), (2, 1)], 3: [(3,), (3, 1)], 4: [(4,), (2, 2), (2, 2), (1, 4)]}
DTYPES = ["float32", "bfloat16", "float64", "int64", "uint8", "bool", "complex64", "float8_e4m3fn"]

SAVE = """
    from support.meshes import laid_out, whole_of

    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, {"tensors": [laid_out(whole_of(case), case.saved) for case in cases]})
"""
RESTORE = """
    from support.meshes import laid_out, piece_of, whole_of
    from tierctl.engine.state.restore import reshard

    reshard._SCRATCH = scratch or reshard._SCRATCH
    live = [laid_out(whole_of(case._replace(seed=case.seed + 1)), case.restored) for case in cases]
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore({"tensors": list(live)})
    result = list(map(piece_of, live))
"""


@st.composite
def specs(draw, size, dimensions):
    """None is a plain tensor, equal on all ranks."""
    if draw(st.sampled_from([False] * 6 + [True])):
        return None
    mesh = draw(st.sampled_from(MESHES[size]))
    cuts = tuple(draw(st.sampled_from([*range(dimensions), None])) for _ in mesh)
    return Spec(mesh, cuts, backwards=len(mesh) == 2 and draw(st.booleans()))


@st.composite
def cases(draw, saving, restoring):
    dimensions = draw(st.sampled_from([2, 1, 3, 2, 3, 4, 0]))
    shape = tuple(draw(st.sampled_from([5, 1, 2, 3, 4, 7, 8, 9, 13, 0])) for _ in range(dimensions))
    layouts = (draw(specs(size, dimensions)) for size in (saving, restoring))
    return Case(shape, draw(st.sampled_from(DTYPES)), draw(st.integers(0, 1000)), *layouts)


def check_resharding(site, saving, restoring, chosen, scratch=None):
    wholes = list(map(whole_of, chosen))
    if saving:
        results_of(site, saving, SAVE, cases=chosen)
    else:
        with tierctl.Checkpointer(site.policy_file) as ckpt:
            ckpt.save(1, {"tensors": wholes})
    by_rank = results_of(site, restoring, RESTORE, cases=chosen, scratch=scratch)
    for case, whole, *pieces in zip(chosen, wholes, *by_rank, strict=True):
        assert {assembled([*pieces, own], whole) for own in pieces} == {bits(whole)}, case
    for case, found, whole in zip(chosen, tierctl.load(site.policy_file)["tensors"], wholes, strict=True):
        assert_same(found, whole, repr(case))


@pytest.mark.parametrize(
    ("saving", "restoring"), [("aabb", "abb"), ("ab", "aabb"), ("aabb", "aabb"), ("aab", "a"), ("", "aabb")]
)
def test_random_tensors_carry_over_between_meshes(site, saving, restoring):
    """Without `saving` nodes, one plain process saves."""
    node_policy(site, lustre={})
    chosen = examples(cases(len(saving) or 1, len(restoring)), 120)
    assert any(not case.shape for case in chosen) and any(0 in case.shape for case in chosen)
    check_resharding(site, saving, restoring, chosen)


def test_pieces_that_span_many_chunks_carry_over_through_little_scratch_memory(site):
    node_policy(site, host={}, lustre={"compress": "zstd"})
    rows, columns, grid = Spec((3,), (0,)), Spec((3,), (1,)), Spec((2, 2), (1, 0))
    chosen = [
        Case((1001, 701), "float32", 1, rows, grid),
        Case((701, 1001), "bfloat16", 2, columns, Spec((2, 2), (None, 0))),
        Case((3, 400003), "uint8", 3, Spec((3,), (None,)), Spec((4,), (1,))),
    ]
    check_resharding(site, "aab", "aabb", chosen, scratch=MIB // 4)


def test_a_rank_reads_only_the_ranges_that_it_needs(site):
    node_policy(site, lustre={"faulty": True})
    chosen = [Case((8, 4 * MIB), "uint8", seed, Spec((2,), (0,)), Spec((4,), (0,))) for seed in (1, 2)]
    results_of(site, "ab", SAVE, cases=chosen)
    program = """
        from support.meshes import laid_out, whole_of

        state = {"tensors": [laid_out(torch.zeros(c.shape, dtype=torch.uint8), c.restored) for c in cases]}
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.restore(state, only="tensors.1")
        assert torch.equal(state["tensors"][1].to_local(), whole_of(cases[1]).chunk(size)[rank])
    """
    with site.fault("lustre", "note", "got", "*.safetensors") as reads:
        results_of(site, "abcd", program, cases=chosen)
    for rank, node in enumerate("abcd"):
        calls = [call for call in reads.calls if call.node == node]
        assert {call.name.rpartition("/")[2] for call in calls} == {f"part-{rank // 2:05d}.safetensors"}
        # Checksums cover whole MiB, so each end of a range may cost the rest of one.
        assert 8 * MIB <= sum(call.size for call in calls) <= 9 * MIB
