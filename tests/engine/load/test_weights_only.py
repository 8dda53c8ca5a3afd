"""Reading checkpoints that have aged into their weights, and checkpoints whose base is damaged."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import tierctl
from support.components import assert_equal_values, bases, new_state, restored_values, train, values_of
from support.proxy import Proxy
from support.ranks import node_policy, results_of
from support.training import assert_same

AGEING = {"keep": {"last": 1}, "keep_weights": {"last": 3}}
INCREMENTAL = {"incremental": True}


@pytest.fixture
def saved(site):
    """Step 3 is whole, and steps 1 and 2 are left as weights."""
    return train(site.policy(INCREMENTAL, lustre=AGEING), [1, 2, 3], metrics={"loss": 0.5})


def weights_in(values):
    return {path.removeprefix("model."): t for path, t in values.items() if path.startswith("model.")}


def loaded(*arguments, **options):
    return dict(tierctl.load(*arguments, **options)["model"])


def folder(site, kind, step, tier="lustre"):
    (found,) = site.root(tier).glob(f"run/{kind}-{step:08d}-*")
    return found


@pytest.mark.slow
def test_load_restore_and_export_read_the_weights_by_any_name(site, saved):
    id, expected = folder(site, "weights", 1).name, weights_in(saved[1])
    for name in (1, id, id.replace("weights", "step")):
        assert_same(loaded(site.policy_file, name, "model"), expected)
    assert_same(loaded(site.root("lustre") / "run", 1, "model"), expected)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        restored = ckpt.restore(state := new_state(seed=9), 1, only="model")
    assert (restored.id, restored.metrics) == (id.replace("weights", "step"), {"loss": 0.5})
    assert_same(values_of(state), {f"model.{name}": t for name, t in expected.items()})
    assert site.json("export", 1, "--to", "out")["id"] == restored.id
    torch.testing.assert_close(load_file(site.folder / "out/model.safetensors"), expected, rtol=0, atol=0)
    refused = site.cli("export", 1, "--key", "optim", "--to", "more", "--dry-run", status=3)
    assert "only the weights of step 1" in refused.stderr
    assert_same(restored_values(site.policy_file), saved[3])


@pytest.mark.parametrize("only", [None, ["model", "optim"]])
def test_asking_for_more_says_what_is_left_and_changes_nothing(site, saved, only):
    before = values_of(state := new_state(seed=9))
    message = r"only the weights of step 2 are left \(model\), on lustre; read them with"
    with tierctl.Checkpointer(site.policy_file) as ckpt, pytest.raises(tierctl.NotFound, match=message):
        ckpt.restore(state, 2, only=only)
    assert_equal_values(state, before)
    with pytest.raises(tierctl.NotFound, match=message):
        tierctl.load(site.policy_file, 2, only)


def test_a_restore_that_skips_the_rest_reads_the_weights(site, saved):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(state := new_state(seed=9), 1, skip="optim")
        assert_same(weights_in(values_of(state)), weights_in(saved[1]))
        with pytest.raises(tierctl.NotFound, match="only the weights of step 2"):
            ckpt.restore(state, 2, skip="model.head")
        assert_same(weights_in(values_of(state)), weights_in(saved[1]))


def test_a_restore_warns_of_later_work_that_is_left_only_as_weights(site, caplog):
    train(policy := site.policy(lustre=AGEING | {"keep": {"last": 2}}), [1, 2, 3])
    restored_values(policy)
    assert "had reached" not in caplog.text
    shutil.rmtree(folder(site, "step", 3))
    restored_values(policy)
    assert "had reached step 3, but only its weights are visible; using step 2" in caplog.text


def test_training_goes_on_from_weights_and_their_step_means_the_live_one(site, saved):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.restore(state := new_state(seed=9), 1, only="model")
        ckpt.save(2, state)
    assert_same(restored_values(site.policy_file), values_of(state))
    assert_same(loaded(site.policy_file, 1, "model"), weights_in(saved[1]))
    assert_same(loaded(site.policy_file, 2, "model"), weights_in(saved[1]))


def test_weights_come_from_the_fastest_tier_and_the_rest_is_not_touched(site):
    policy = site.policy(nvme=AGEING, lustre={})
    saved = train(policy, [1, 2])
    with tierctl.Checkpointer(policy) as ckpt:
        assert ckpt.restore(new_state(), 1).tier == "lustre"
        (folder(site, "step", 1) / "part-00000.safetensors").unlink()
        state = new_state(seed=9)
        assert ckpt.restore(state, 1, only="model").tier == "nvme"
    assert_same(weights_in(values_of(state)), weights_in(saved[1]))


@pytest.mark.slow
def test_a_selection_that_turns_out_to_need_more_reads_the_whole_checkpoint(site):
    policy = site.policy(lustre=AGEING)
    policy.write_text(f"{policy.read_text()}weights: [model.head]\n")
    saved = train(policy, [1, 2])
    assert_same(loaded(policy, 2, "model"), weights_in(saved[2]))
    assert site.json("export", "--to", "out")["tensors"] == 4
    assert loaded(policy, 1, "model.head").keys() == {"head.weight", "head.bias"}
    with pytest.raises(tierctl.NotFound, match=r"only the weights of step 1 are left \(model.head\)"):
        tierctl.load(policy, 1, "model")


def test_a_run_with_only_weights_is_not_new(site, saved):
    shutil.rmtree(folder(site, "step", 3))
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        assert ckpt.has_checkpoint()
        for only in (None, "model"):
            with pytest.raises(tierctl.NotFound, match=r"no whole checkpoint.*weights of step 3"):
                ckpt.restore(new_state(), only=only)
    assert "only weights are visible, from which no job can resume" in site.cli("status").stdout
    assert "3 copies are whole, counting 3 with only the weights" in site.cli("verify").stdout


def test_a_first_save_that_was_killed_between_its_seals_does_not_block_the_restart(site):
    policy = site.policy(lustre=AGEING)
    with pytest.raises(KeyError), tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, new_state()).committed()
        raise KeyError
    site.wait_for_processes()
    (folder(site, "step", 1) / "manifest.json").unlink()
    saved = train(policy, [1])
    assert_same(restored_values(policy), saved[1])


def test_folders_load_beside_their_components_and_name_those_that_are_absent(site, saved):
    site.cli("restore", "--to", "whole")
    (link := site.folder / "link").symlink_to(folder(site, "step", 3))
    for source in (folder(site, "step", 3), link, site.folder / "whole"):
        assert tierctl.load(source).keys() == {"model", "optim"}
        assert_same(loaded(source, keys="model"), weights_in(saved[3]))
    assert_same(loaded(folder(site, "weights", 1)), weights_in(saved[1]))
    with tierctl.Checkpointer(site.policy(run="other", nvme={})) as ckpt:
        ckpt.restore(state := new_state(seed=9), only="model", source=folder(site, "weights", 1))
    assert_same(weights_in(values_of(state)), weights_in(saved[1]))
    alone = shutil.copytree(folder(site, "step", 3), site.folder / "copy")
    with pytest.raises(tierctl.NotFound, match=f"{bases(site, 'lustre')[0].name} and weights-00000003"):
        tierctl.load(alone)


@pytest.mark.long
@pytest.mark.moto(reason="MinIO has no Glacier")
def test_an_export_thaws_only_the_weights(site, s3):
    thaws = []
    with Proxy(s3.endpoint) as proxy:
        proxy.on_request = lambda exchange: thaws.extend([exchange.path] * ("?restore" in exchange.path))
        archive = s3.tier(storage_class="GLACIER", promote="nightly", endpoint_url=proxy.endpoint)
        saved = train(site.policy(INCREMENTAL, lustre=AGEING, archive=archive), [1])
        site.cli("archive")
        site.cli("export", "--from", "archive", "--wait", "--to", "out")
    assert_same(load_file(site.folder / "out/model.safetensors")["head.bias"], saved[1]["model.head.bias"])
    assert {path.split("/")[-2].partition("-")[0] for path in thaws} == {"base", "weights"}


def damage_base(site, tier):
    (base,) = site.root(tier).rglob("base-*/part-00000.safetensors")
    data = bytearray(base.read_bytes())
    data[-1] ^= 1
    base.write_bytes(data)


def test_a_damaged_base_is_read_from_a_tier_that_has_it_for_another_checkpoint(site, caplog):
    policy = site.policy(INCREMENTAL, nvme={}, lustre={})
    saved = train(policy, [1, 2])
    shutil.rmtree(folder(site, "step", 2))
    damage_base(site, "nvme")
    assert_same(restored_values(policy), saved[2])
    assert "read from another copy" in caplog.text
    damage_base(site, "lustre")
    with pytest.raises(tierctl.Corrupt):
        restored_values(policy)


@pytest.mark.slow
def test_several_ranks_read_a_damaged_base_from_another_tier(site):
    program = """
        from support.components import new_state, train_step, values_of

        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.restore(state := new_state(seed))
            for step in steps:
                train_step(state)
                ckpt.save(step, state)
                ckpt.wait()
        result = {path: t.sum().item() for path, t in values_of(state).items()}
    """
    site.policy(INCREMENTAL, nvme={}, lustre={})
    saved = results_of(site, "aa", program, seed=0, steps=[1, 2])
    shutil.rmtree(folder(site, "step", 2))
    damage_base(site, "nvme")
    assert results_of(site, "aa", program, seed=1, steps=[]) == saved


SAVE = """
    state = parallel_state("fsdp")
    next(state["model"].parameters()).requires_grad_(False)
    result = {}
    with tierctl.Checkpointer(policy) as ckpt:
        for step in (1, 2):
            for parameter in list(state["model"].parameters())[1:]:
                parameter.grad = torch.ones_like(parameter)
            state["optim"].step()
            result[step] = {k: t.full_tensor().tolist() for k, t in state["model"].state_dict().items()}
            ckpt.save(step, state)
            ckpt.wait()
"""
READ = """
    def weights(name, **options):
        state = parallel_state("fsdp", seed=5)
        with tierctl.Checkpointer(options.pop("policy", policy)) as ckpt:
            if name == 1:
                with pytest.raises(tierctl.NotFound, match="only the weights of step 1"):
                    ckpt.restore(state, name, only=["model", "optim"], **options)
            ckpt.restore(state, name, only="model", **options)
        return {k: t.full_tensor().tolist() for k, t in state["model"].state_dict().items()}

    result = [weights(1), weights(2), weights("latest", policy=other, source=whole)]
    if is_shared:
        assert weights(1, policy=other, source=policy) == result[0]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "tiers",
    [{"lustre": AGEING}, {"host": {}, "nvme": AGEING, "lustre": {"keep": {"last": 1}}}],
    ids=["shared", "per-node"],
)
def test_other_ranks_read_the_weights_of_a_sharded_run(site, tiers):
    node_policy(site, INCREMENTAL, **tiers)
    saved = results_of(site, "ab", SAVE)[0]
    site.cli("restore", "--to", "whole")
    other = {"run": "other", "tiers": [{"name": "x", "driver": "shared", "path": str(site.folder / "x")}]}
    variables = {"other": other, "whole": str(site.folder / "whole"), "is_shared": "nvme" not in tiers}
    assert results_of(site, "aab", READ, **variables) == [[saved[1], saved[2], saved[2]]] * 3
