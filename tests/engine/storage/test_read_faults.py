"""A checkpoint that could not be read for a copy is tried again, and is not forgotten at `close`."""

import pytest

import tierctl
from support.training import filled
from support.waiting import wait_for

TIERS = {"nvme": {"faulty": True, "keep": {"last": 1}}, "lustre": {"keep": {"last": 1}}}


def fail_to_copy_a_pin(site, ckpt):
    fault = site.fault("nvme", "Corrupt", "read", "*/step-00000001-*/*.safetensors")
    with pytest.raises(tierctl.SaveFailed, match="injected"):
        ckpt.save(1, filled(1), pin="v1").wait()
    ckpt.save(2, filled(2))
    ckpt.wait()
    return fault


@pytest.mark.parametrize("repair", [True, False])
def test_a_pin_is_copied_once_a_read_fault_has_passed(site, repair):
    with tierctl.Checkpointer(site.policy(**TIERS)) as ckpt:
        fail_to_copy_a_pin(site, ckpt).clear()
        if repair:
            site.cli("verify", "--repair")
            ckpt.wait()
            wait_for(lambda: 1 in site.steps("lustre"), "the pin to be copied")
    assert site.steps("lustre") == [1, 2] and "damaged" not in site.cli("ls").stderr


def test_close_fails_while_a_pin_cannot_be_read(site):
    ckpt = tierctl.Checkpointer(site.policy(**TIERS))
    fail_to_copy_a_pin(site, ckpt)
    with pytest.raises(tierctl.SaveFailed, match=r'step 1 did not reach tier "lustre".*verify --repair'):
        ckpt.close()
    assert (site.steps("nvme"), site.steps("lustre")) == ([1, 2], [2])
