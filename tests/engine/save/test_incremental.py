"""`save: {incremental: true}` stores unchanged tensors once on each tier."""

import json

import pytest
import torch
from safetensors.torch import load_file

import tierctl
from support.components import bases, bytes_on, listing_of, new_state, restored_values, train
from tierctl.engine.save import saver

INCREMENTAL = {"incremental": True}


def assert_restores(site, saved):
    for step, values in saved.items():
        torch.testing.assert_close(restored_values(site.policy_file, step), values, rtol=0, atol=0)


@pytest.mark.parametrize("compress", ["none", "zstd"])
@pytest.mark.parametrize("first", ["slot", "buffered", "streamed"])
def test_a_frozen_base_is_written_once_on_each_tier_also_across_jobs(site, monkeypatch, first, compress):
    if first == "streamed":
        monkeypatch.setattr(saver, "RING_SIZE", 0)
    memory = {"host": {}} if first == "slot" else {}
    policy = site.policy(INCREMENTAL, **memory, nvme={"compress": compress}, lustre={})
    saved = train(policy, [1, 2])
    written = {
        path: path.stat().st_mtime_ns for t in ("nvme", "lustre") for path in bases(site, t)[0].rglob("*")
    }
    saved |= train(policy, [3, 4], new_state(seed=1))
    assert {path: path.stat().st_mtime_ns for path in written} == written
    for tier in ("nvme", "lustre"):
        assert len(bases(site, tier)) == 1 and site.steps(tier) == [1, 2, 3, 4]
        assert listing_of(site, tier).used == bytes_on(site, tier) < 2.81e6 + 4 * 1.22e6
    assert_restores(site, saved)
    site.wipe("host", "nvme")
    assert_restores(site, saved)
    assert load_file(bases(site, "lustre")[0] / "part-00000.safetensors").keys() == {
        "model.base.weight",
        "model.base.bias",
    }


def test_a_checkpoint_in_memory_is_whole(site):
    saved = train(site.policy(INCREMENTAL, host={}), [1])
    assert not bases(site, "host")
    assert_restores(site, saved)


def test_a_change_of_one_element_makes_a_new_base_and_the_old_one_goes_with_its_last_checkpoint(site):
    def change(step, state):
        if step == 2:
            state["model"]["base"].weight.data[500, 3] += 1

    policy = site.policy(INCREMENTAL, host={}, nvme={"keep": {"last": 2}}, lustre={})
    saved = train(policy, [1, 2, 3, 4], before_save=change)
    assert [len(bases(site, tier)) for tier in ("nvme", "lustre")] == [1, 2]
    assert_restores(site, saved)


def test_a_change_that_keeps_the_crc32c_makes_a_new_base(site):
    def change(step, state):
        if step == 2:  # XOR with the CRC's polynomial leaves the CRC as it is.
            raw = state["model"]["base"].weight.data.view(torch.uint8).view(-1)
            raw[8:13] ^= torch.tensor([0xF1, 0x76, 0xEC, 0x05, 0x01], dtype=torch.uint8)

    saved = train(site.policy(INCREMENTAL, host={}, nvme={}), [1, 2], before_save=change)
    first, second = (json.loads((copy / "part-00000.json").read_text()) for copy in site.copies("nvme"))
    assert first["files"][0] == second["files"][0] and len(bases(site, "nvme")) == 2
    assert_restores(site, saved)


def test_an_unfrozen_base_is_saved_with_the_rest(site):
    def unfreeze(step, state):
        if step >= 2:
            state["model"]["base"].requires_grad_(True)
            for parameter in state["model"]["base"].parameters():
                parameter.data += 1

    saved = train(
        site.policy(INCREMENTAL, host={}, nvme={"keep": {"last": 2}}), [1, 2, 3], before_save=unfreeze
    )
    assert not bases(site, "nvme") and not listing_of(site, "nvme").components
    assert_restores(site, {step: saved[step] for step in (2, 3)})


def test_the_base_loses_what_keeps_changing_and_gains_what_never_does(site):
    state = {
        "ema": torch.nn.Parameter(torch.rand(1 << 20), requires_grad=False),
        "table": torch.rand(1 << 20),
    }
    with tierctl.Checkpointer(site.policy(INCREMENTAL, host={}, nvme={"keep": {"last": 2}})) as ckpt:
        for step in range(1, 7):
            state["ema"].data += 1
            ckpt.save(step, state)
            ckpt.wait()
    (base,) = bases(site, "nvme")
    assert load_file(base / "part-00000.safetensors").keys() == {"table"}
    torch.testing.assert_close(tierctl.load(site.policy_file), state, rtol=0, atol=0)


def test_the_next_save_repairs_a_damaged_base_for_all_checkpoints(site, caplog):
    policy, state = site.policy(INCREMENTAL, host={}, nvme={}), new_state()

    def damage(step, state):
        if step == 3:
            with open(bases(site, "nvme")[0] / "part-00000.safetensors", "r+b") as file:
                file.seek(1 << 21)
                file.write(b"bad bytes")

    saved = train(policy, [1, 2, 3], state, before_save=damage)
    assert "other checkpoints share it" in caplog.text and not listing_of(site, "nvme").damaged
    assert_restores(site, saved)


def test_a_run_with_nothing_frozen_stays_in_format_1(site):
    state = new_state()
    state["model"].requires_grad_(True)
    train(site.policy(INCREMENTAL, host={}, nvme={}), [1], state)
    (copy,) = site.copies("nvme")
    assert json.loads((copy / "manifest.json").read_text())["format"] == 1
    assert "format" not in json.loads((copy / "part-00000.json").read_text())
