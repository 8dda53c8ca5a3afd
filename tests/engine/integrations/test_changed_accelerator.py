"""`strict=False`, `rename` and `resize` apply inside an Accelerator."""

import pytest

import tierctl
from support.changed_models import by_name, expected_after, fresh, moved, trained
from support.training import assert_same

pytestmark = [pytest.mark.slow, pytest.mark.long]


def test_an_accelerators_optimizer_follows_its_changed_model(site):
    from accelerate import Accelerator

    def prepared(state):
        (accelerator := Accelerator(cpu=True)).prepare(*state.values())
        return {"accelerator": accelerator}

    before = by_name(live := fresh(embed=9, new=5, head=3))
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        ckpt.save(1, prepared(saved := trained(embed=6, fc=3)))
        with pytest.raises(tierctl.Mismatch) as raised:
            ckpt.restore(state := prepared(live))
        restored = ckpt.restore(state, **raised.value.suggestion)
    assert restored.resized == ["accelerator.models.0.embed.weight"]
    assert_same(by_name(live), expected_after(moved(by_name(saved), fc="head"), before))
