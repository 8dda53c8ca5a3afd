"""`strict`, `rename` and `resize` stay in a script that is requeued."""

import pytest
import torch

import tierctl
from support.changed_models import by_name, expected_after, fresh, layers, moved, state_of, trained
from support.training import assert_same
from tierctl.engine.state.restore import restore

SWAP = {"model.a": "model.b", "model.b": "model.a"}


@pytest.fixture
def policy(site):
    return site.policy(lustre={"keep": {"last": 5}})


def job(policy, state, saves=None, **options):
    """Restores, and then trains and saves that step. Returns `by_name` after the restore."""
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(state, **options)
        found = by_name(state)
        if saves:
            ckpt.save(saves, trained(state))
    return found


@pytest.mark.parametrize(
    ("names", "rows"),
    [({"a": "b", "b": "a"}, "ab"), ({"a": "b", "b": "c"}, "bc"), ({"b": "c"}, "abc"), ({"b": "c"}, "ac")],
    ids=["swap", "chain", "insertion", "one"],
)
def test_a_rename_applies_to_old_checkpoints_only(site, policy, names, rows):
    def make():
        return fresh(embed=9, **dict.fromkeys(rows, 4))

    rename = {f"model.{old}": f"model.{new}" for old, new in names.items()}
    options = {"rename": rename, "resize": "model.embed", "strict": False}
    job(policy, old := fresh(embed=6, a=4, b=4), saves=1)
    changed = expected_after(moved(by_name(old), **names), by_name(make()))
    assert_same(job(policy, make(), **options), changed)  # It is requeued before its first save.
    assert_same(job(policy, second := make(), saves=2, **options), changed)
    assert_same(job(policy, third := make(), saves=3), by_name(second))  # The arguments are gone for a while.
    assert_same(job(policy, make(), **options), by_name(third))
    for step in (2, 3):
        site.flip("lustre", step)
    assert_same(job(policy, make(), **options), changed)


def test_only_the_first_checkpoints_after_a_change_are_read_twice(policy, monkeypatch):
    verified = []
    monkeypatch.setattr(restore, "verify_tensors", lambda reader, *_: verified.append(reader.checkpoint.step))
    job(policy, fresh(embed=6), saves=1)
    for step in (2, 30, 400, 5000):
        job(policy, fresh(embed=9) | {"log": "x" * step}, saves=step, resize="model.embed", strict=False)
        job(policy, fresh(embed=9))
    assert verified == [2, 30]


def test_a_run_that_began_with_the_arguments_is_never_swapped(policy):
    job(policy, first := fresh(a=4, b=4), saves=1, rename=SWAP)
    assert_same(job(policy, fresh(a=4, b=4), rename=SWAP), by_name(first))


def test_a_swap_is_not_repeated_when_the_script_gains_another_rename(policy):
    job(policy, fresh(a=4, b=4, fc=4), saves=1)
    job(policy, second := fresh(a=4, b=4, fc=4), saves=2, rename=SWAP)
    found = job(policy, fresh(a=4, b=4, head=4), rename=SWAP | {"model.fc": "model.head"})
    assert_same(found, moved(by_name(second), fc="head"))


def test_a_later_restore_decides_whether_the_state_is_swapped(policy):
    job(policy, fresh(a=4, b=4), saves=1)
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.restore(state := fresh(a=4, b=4), rename=SWAP)
        ckpt.restore({})
        ckpt.save(2, state)
        assert_same(by_name(state), job_in(ckpt, rename=SWAP))
        ckpt.restore(plain := fresh(a=4, b=4), 1)
        ckpt.save(3, plain)
        assert_same(by_name(state), job_in(ckpt, rename=SWAP))


def job_in(ckpt, **options):
    ckpt.restore(state := fresh(a=4, b=4), **options)
    return by_name(state)


def test_a_checkpoint_that_fits_is_left_alone_though_its_job_never_renamed(policy, caplog):
    job(policy, first := fresh(a=4, b=4, head=4), saves=1)
    rename = {"model.a": "model.b", "model.fc": "model.head"}
    assert_same(job(policy, fresh(a=4, b=4, head=4), rename=rename), by_name(first))
    assert "rename does not apply to model.a" in caplog.text


def test_with_a_source_they_apply_to_it_and_later_to_the_runs_own_checkpoints(site):
    job(site.policy(run="base", lustre={}), base := fresh(embed=6, a=4, b=4), saves=1)
    options = {"source": site.root("lustre") / "base", "rename": SWAP, "resize": "model.embed"}
    policy, before = site.policy(lustre={}), by_name(first := fresh(embed=7, a=4, b=4))
    assert_same(
        job(policy, first, saves=1, **options), expected_after(moved(by_name(base), a="b", b="a"), before)
    )
    before = by_name(grown := fresh(embed=9, a=4, b=4))
    assert_same(job(policy, grown, **options), expected_after(by_name(first), before))
    with pytest.raises(tierctl.Mismatch, match="skip applies only without source="):
        job(
            policy,
            state_of(layers(1, embed=7, a=4, b=4).double()),
            **options,
        )


def test_a_misspelt_present_path_is_an_error_in_the_first_job(policy):
    with pytest.raises(tierctl.UsageError, match="embedd"):
        job(policy, fresh(embed=6), resize=["model.embedd"])


def test_a_renamed_mask_stays_exempt_and_a_renamed_weight_can_diverge(site, policy):
    def with_mask(name, **rows):
        (state := fresh(**rows))["model"][name].bias.data[0] = -torch.inf
        return state

    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, with_mask("a", a=4, b=4))
    with tierctl.Checkpointer(policy) as ckpt:
        state = with_mask("new", mask=4, head=4, new=4)
        ckpt.restore(state, rename={"model.a": "model.mask", "model.b": "model.head"}, strict=False)
        ckpt.save(2, state)
        ckpt.restore(state, 1, rename={"model.a": "model.mask", "model.b": "model.head"}, strict=False)
        state["model"]["head"].weight.data[0] = torch.nan
        ckpt.save(3, state)
    assert {each.step: each.diverged for each in tierctl.Run(policy).checkpoints()} == {
        1: False,
        2: False,
        3: True,
    }
