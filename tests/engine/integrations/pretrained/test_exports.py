"""An export of a transformers or PEFT model opens with `from_pretrained`, with nothing copied by hand."""

import copy
import hashlib
import importlib
import json
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

import tierctl
from support import commands
from support.commands import export, write_folder
from support.huggingface import (
    logits,
    new_mixtral,
    new_model,
    new_tokenizer,
    new_trainer,
    opened,
    trained,
    with_lora,
)
from support.ranks import results_of
from support.training import assert_same
from tierctl.engine.integrations.pretrained import descriptions
from tierctl.engine.operations.export.existing_files import LISTING
from tierctl.engine.state.flatten.tree import array_bytes

pytestmark = pytest.mark.slow

CONFIGS = ["config.json", "generation_config.json"]
TOKENIZER = ["tokenizer.json", "tokenizer_config.json"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]


@pytest.fixture(autouse=True)
def policy(site):
    return site.policy(lustre={})


def tree(folder):
    return {name: data for name, data in commands.tree(folder).items() if name != LISTING}


def saved(site, *states):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        for step, state in enumerate(states, 1):
            ckpt.save(step, state)


def exported(site, *arguments):
    """Exports to a new folder, and returns it."""
    folder = site.folder / f"release-{len(list(site.folder.glob('release-*')))}"
    report = export(site, *arguments, to=folder.name)
    assert sorted(report["files"]) == sorted(name for name, data in tree(folder).items() if data is not None)
    return folder


def assert_opens_as(folder, tuned, base=new_model):
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), folder)), logits(tuned))


def test_a_trainers_run_opens_from_a_compressed_archive(site):
    policy = site.policy(nvme={}, archive={"compress": "zstd"})
    model, tokenizer = new_model(), new_tokenizer(chat_template="{{ messages }}")
    model.generation_config.max_new_tokens = 3
    trained(site.folder / "output", policy, model=model, tokenizer=tokenizer, max_steps=2)
    site.wipe("nvme")
    planned = export(site, "--dry-run")["files"]
    folder = exported(site)
    expected = sorted([*CONFIGS, *TOKENIZER, "chat_template.jinja", "model.safetensors"])
    assert sorted(tree(folder)) == sorted(planned) == expected
    loaded = opened(folder)
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert (loaded.config.architectures, loaded.generation_config.max_new_tokens) == (["GPT2LMHeadModel"], 3)
    assert AutoTokenizer.from_pretrained(folder)("w3 token")["input_ids"] == [3, 31]
    assert list(tierctl.load(policy)) == ["model", "optim", "sched", "rng", "trainer"]
    assert not any("tokenizer" in tensor["name"] for tensor in site.json("show")["tensors"])

    assert opened(exported(site, "--dtype", "bf16", "--max-shard-size", "2KB")).dtype == torch.bfloat16
    for option in ("--tensors-only", "--keep-prefixes"):
        assert list(tree(exported(site, option))) == ["model.safetensors"]


def test_a_plain_loop_serializes_once_and_notices_a_new_vocabulary(site, monkeypatch):
    model, tokenizer, writes = new_model(), new_tokenizer(), []
    monkeypatch.setattr(descriptions, "array_bytes", lambda data: writes.append(data) or array_bytes(data))
    state, settings = (
        {"model": torch.compile(model, backend="eager"), "tokenizer": tokenizer},
        dict(vars(model.config)),
    )
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, state)
        tokenizer(["w1", "w2 w3"], padding=True)
        ckpt.save(2, state)
        assert len(writes) == 4 and vars(model.config) == settings
        tokenizer.add_tokens(["<new>"])
        model.resize_token_embeddings(33, mean_resizing=False)
        ckpt.save(3, state)
        tokenizer.pad_token, model.generation_config.max_new_tokens = "<new>", 7
        ckpt.save(4, state)
    for step, size, pad, new_tokens in [(2, 32, 0, None), (3, 33, 0, None), (4, 33, 32, 7)]:
        folder = exported(site, step)
        loaded, words = opened(folder), AutoTokenizer.from_pretrained(folder)
        assert (loaded.config.vocab_size, len(words), words.pad_token_id) == (size, size, pad)
        assert loaded.generation_config.max_new_tokens == new_tokens
    assert torch.equal(logits(loaded), logits(model))


def test_a_tokenizer_may_join_or_leave_the_state_and_a_restore_leaves_it_alone(site):
    tokenizer = new_tokenizer()
    saved(
        site, {"model": new_model()}, {"model": new_model(), "tokenizer": new_tokenizer(model_max_length=5)}
    )
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        for step in (1, 2):
            assert ckpt.restore(state := {"model": new_model(), "tokenizer": tokenizer}, step).step == step
            assert state["tokenizer"] is tokenizer and tokenizer.model_max_length != 5
        assert ckpt.restore({"model": new_model()}).step == 2


def test_a_model_whose_files_have_other_names_than_its_weights(site):
    saved(site, {"model": (model := new_mixtral())})
    model.save_pretrained(site.folder / "own")
    assert load_file(site.folder / "own/model.safetensors").keys() != model.state_dict().keys()
    assert torch.equal(logits(opened(exported(site))), logits(model))


def test_each_model_gets_its_own_config_and_the_nearest_tokenizer(site, caplog):
    wrapper = nn.ModuleDict({"module": new_mixtral()})
    teacher = {"model": new_model(), "words": new_tokenizer(model_max_length=5)}
    saved(
        site,
        {
            "model": wrapper,
            "teacher": teacher,
            "one": new_tokenizer(model_max_length=6),
            "two": new_tokenizer(),
        },
    )
    folder = exported(site, "--key", "teacher.model")
    assert (opened(folder).config.model_type, AutoTokenizer.from_pretrained(folder).model_max_length) == (
        "gpt2",
        5,
    )
    with pytest.raises(tierctl.UsageError, match=r"both 'one' and 'two' .* --skip"):
        exported(site, "--key", "model.module")
    folder = exported(site, "--key", "model.module", "--skip", "two")
    assert (opened(folder).config.model_type, AutoTokenizer.from_pretrained(folder).model_max_length) == (
        "mixtral",
        6,
    )
    assert list(tree(exported(site, "--skip", "one", "--skip", "two"))) == ["model.safetensors"]
    assert "use --key 'model.module'" in caplog.text


def test_a_processor_brings_its_tokenizer(site):
    tokenizer = new_tokenizer()
    processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(feature_size=8), tokenizer)
    saved(site, {"model": new_model(), "tokenizer": tokenizer, "processor": processor})
    loaded = AutoProcessor.from_pretrained(exported(site))
    assert (loaded.feature_extractor.feature_size, len(loaded.tokenizer)) == (8, 32)


OWN_CODE = """
from transformers import GPT2Config, GPT2LMHeadModel

class OwnConfig(GPT2Config):
    model_type = "own"

class OwnModel(GPT2LMHeadModel):
    config_class = OwnConfig
"""


def test_a_model_with_its_own_code_brings_it(site, monkeypatch):
    monkeypatch.syspath_prepend(write_folder(site.folder / "code", **{"own_code.py": OWN_CODE.encode()}))
    code = importlib.import_module("own_code")
    monkeypatch.setitem(sys.modules, "own_code", sys.modules.pop("own_code"))
    code.OwnConfig.register_for_auto_class()
    code.OwnModel.register_for_auto_class("AutoModelForCausalLM")
    saved(site, {"model": code.OwnModel(code.OwnConfig(vocab_size=8, n_embd=4, n_layer=1, n_head=1))})
    files = tree(exported(site))
    assert files["own_code.py"] == OWN_CODE.encode()
    expected = {"AutoConfig": "own_code.OwnConfig", "AutoModelForCausalLM": "own_code.OwnModel"}
    assert json.loads(files["config.json"])["auto_map"] == expected


def test_no_credential_is_stored(site):
    model = new_model()
    model.config.use_auth_token = "hf_secret"
    model.config.id2label, model.config.label2id = {0: "token", 1: "other"}, {"token": 0, "other": 1}
    saved(site, {"model": model, "tokenizer": new_tokenizer(token="hf_secret")})
    assert not any(b"hf_secret" in (data or b"") for data in tree(site.root("lustre")).values())
    assert opened(exported(site)).config.label2id == model.config.label2id


def test_files_that_cannot_be_made_fail_no_save(site, caplog):
    model = new_model()
    model.config.callback = print
    saved(site, {"model": model}, {"model": model})
    assert caplog.text.count("model is saved without the files that an export needs: TypeError") == 1
    assert list(tree(exported(site))) == ["model.safetensors"]
    assert "step 2 was saved without the files of 'model'" in caplog.text


def test_the_users_files_are_kept_and_two_tokenizers_are_never_mixed(site, caplog):
    saved(site, {"model": new_model(), "tokenizer": new_tokenizer()})
    own = {"config.json": b"{}", "tokenizer.json": b"mine"}
    folder = write_folder(site.folder / "out", **own)
    assert sorted(export(site)["files"]) == ["generation_config.json", "model.safetensors"]
    assert own.items() <= tree(folder).items()
    assert all(f"{folder / name} differs from the checkpoint's and is kept" in caplog.text for name in own)


def test_the_files_of_an_earlier_export_are_replaced_unless_the_user_has_changed_them(site):
    def export_again(*arguments):
        for weights in folder.glob("*.safetensors"):
            weights.unlink()
        export(site, *arguments)

    folder, model = site.folder / "out", new_model()
    first = {"model": with_lora(new_model()), "tokenizer": new_tokenizer(chat_template="old")}
    saved(site, first, {"model": model, "tokenizer": new_tokenizer(model_max_length=5)})
    export(site, 1)
    export_again(2, "--dtype", "bf16")
    export_again(2)
    assert tree(folder) == tree(exported(site, 2))
    assert torch.equal(logits(opened(folder)), logits(model))

    (folder / "tokenizer_config.json").write_bytes(b"mine")
    export_again(1)
    assert sorted(tree(folder)) == [*ADAPTER, *TOKENIZER] and tree(folder)["tokenizer_config.json"] == b"mine"


def test_a_listing_in_the_folder_removes_nothing_outside_it(site):
    saved(site, {"model": new_model()})
    outside = write_folder(site.folder / "outside", file=b"mine")
    names = ["../outside/file", str(outside / "file"), "link/file"]
    listing = json.dumps(dict.fromkeys(names, hashlib.sha256(b"mine").hexdigest())).encode()
    (write_folder(site.folder / "out", **{LISTING: listing}) / "link").symlink_to(outside)
    export(site)
    assert tree(outside) == {"file": b"mine"}


@pytest.mark.parametrize("name", ["../escaped", "/tmp/escaped", ".git/config", "a\x1b[2J"])
def test_a_stored_name_cannot_leave_the_folder(site, monkeypatch, name):
    monkeypatch.setattr(descriptions, "_files_in", lambda _: {name: torch.ones(1, dtype=torch.uint8)})
    saved(site, {"model": new_model()})
    with pytest.raises(tierctl.Corrupt, match="is not the name of a model's file") as raised:
        exported(site)
    assert not list(site.folder.glob("release-*")) and "\x1b" not in str(raised.value)


def test_a_damaged_tokenizer_fails_an_export_but_not_a_restore(site):
    tokenizer = new_tokenizer(chat_template="x" * (3 << 20))
    saved(site, {"model": new_model(), "tokenizer": tokenizer})
    site.flip("lustre", 1, at=2 << 20)
    with pytest.raises(tierctl.Corrupt, match="damaged"):
        exported(site)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        assert ckpt.restore({"model": new_model(), "tokenizer": tokenizer}).step == 1


def test_a_trainers_adapter_has_the_files_that_peft_writes(site, policy):
    tuned = with_lora(new_model(), modules_to_save=["ln_f"], use_dora=True)
    trained(site.folder / "output", policy, model=tuned, tokenizer=new_tokenizer(), max_steps=2)
    assert not tuned.peft_config["default"].inference_mode
    folder, own = exported(site, "--max-shard-size", "100B"), site.folder / "own"
    assert sorted(tree(folder)) == [*ADAPTER, *TOKENIZER]
    assert_opens_as(folder, tuned)
    tuned.save_pretrained(own)
    assert_same(*(dict(sorted(load_file(each / ADAPTER[1]).items())) for each in (folder, own)))
    assert json.loads((folder / ADAPTER[0]).read_text()) == json.loads((own / ADAPTER[0]).read_text())
    assert any(
        ".default." in key for key in load_file(exported(site, "--tensors-only") / "model.safetensors")
    )


def test_a_resized_vocabulary_goes_with_the_adapter(site, policy):
    def base(seed=1):
        model = AutoModelForCausalLM.from_pretrained(site.folder / "base")
        torch.manual_seed(seed)
        model.resize_token_embeddings(35, mean_resizing=False)
        return model

    new_model().save_pretrained(site.folder / "base")
    trained(site.folder / "output", policy, model=(tuned := with_lora(base(0))), max_steps=1)
    assert_opens_as(exported(site), tuned, base)


def test_the_main_adapter_is_at_the_top_and_the_others_are_in_folders(site):
    tuned = with_lora(new_model(), "first")
    alone = copy.deepcopy(tuned)
    tuned.add_adapter("second", peft.LoraConfig(r=3, fan_in_fan_out=True, init_lora_weights=False))
    saved(site, {"model": alone}, {"model": tuned})
    assert_opens_as(exported(site, 1), alone)
    assert_opens_as(folder := exported(site), tuned)
    tuned.set_adapter("second")
    assert_opens_as(folder / "second", tuned)

    (site.folder / "out").mkdir()
    (site.folder / "out/second").symlink_to(elsewhere := write_folder(site.folder / "elsewhere"))
    with pytest.raises(tierctl.UsageError, match="second, which is not a plain folder"):
        export(site)
    assert list(tree(elsewhere)) == ["weights"] and list(tree(site.folder / "out")) == ["second"]


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptEncoderConfig(
            task_type="CAUSAL_LM",
            num_virtual_tokens=2,
            encoder_reparameterization_type="LSTM",
            encoder_dropout=0.5,
        ),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.IA3Config(fan_in_fan_out=True, init_ia3_weights=False),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_methods_are_exported_as_of_each_save(site, config):
    tuned = peft.get_peft_model(new_model(), config).train()
    random = torch.get_rng_state()
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        ckpt.save(1, {"model": tuned})
        for parameter in (each for each in tuned.parameters() if each.requires_grad):
            parameter.data += 0.5
        ckpt.save(2, {"model": tuned})
    assert torch.equal(torch.get_rng_state(), random) and all(module.training for module in tuned.modules())
    assert_opens_as(exported(site), tuned)


def test_a_trained_layer_that_peft_does_not_save_is_named(site, caplog):
    tuned = with_lora(new_model())
    tuned.transformer.ln_f.bias.requires_grad_()
    saved(site, {"model": tuned})
    exported(site)
    assert "'base_model.model.transformer.ln_f.bias' was trained too" in caplog.text


def test_an_adapter_that_transformers_has_added(site):
    model = new_model()
    model.add_adapter(peft.LoraConfig(r=2, fan_in_fan_out=True, init_lora_weights=False))
    saved(site, {"model": model})
    assert_opens_as(exported(site), model)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_trainers_folder_gives_only_what_loaders_need(site, has_adapter):
    model = with_lora(new_model(), "mine") if has_adapter else new_mixtral()
    trained(site.folder / "out", model=model, tokenizer=new_tokenizer(), max_steps=2, save_steps=2)
    source = write_folder(site.folder / "out/checkpoint-2", **{"arguments.json": b"{}", "train.py": b""})
    site.cli("import", source, "--settle", 0)
    folder = exported(site)
    if has_adapter:
        assert sorted(tree(folder)) == [*ADAPTER, *TOKENIZER]
        assert_opens_as(folder, model)
    else:
        assert sorted(tree(folder)) == [*CONFIGS, "model.safetensors", *TOKENIZER]
        assert torch.equal(logits(opened(folder)), logits(model))
        assert opened(exported(site, "--dtype", "fp16")).dtype == torch.half


def test_what_a_trainer_wrote_into_save_dir_opens(site):
    trainer = new_trainer(site.folder / "output", tokenizer=new_tokenizer())
    with tierctl.Checkpointer(site.policy_file) as ckpt, ckpt.save_dir(1) as folder:
        trainer.save_model(folder)
    folder = exported(site)
    assert sorted(tree(folder)) == [*CONFIGS, "model.safetensors", *TOKENIZER]
    assert torch.equal(logits(opened(folder)), logits(trainer.model))


UNDER_FSDP1 = """
    from torch.distributed.fsdp import FullyShardedDataParallel
    from support.huggingface import new_model, with_lora

    options = {"use_orig_params": True, "device_id": torch.device("cpu")}
    layers = {"auto_wrap_policy": lambda module, recurse, **_: recurse or "Block" in type(module).__name__}
    state = {
        "model": FullyShardedDataParallel(new_model(), **options, **layers),
        "lora": FullyShardedDataParallel(with_lora(new_model()), **options, **layers),
    }
    with tierctl.Checkpointer(policy) as ckpt:
        result = ckpt.save(1, state).step
"""


@pytest.mark.long
def test_under_fsdp1_a_model_opens_and_an_adapter_is_refused(site):
    assert results_of(site, "aa", UNDER_FSDP1) == [1, 1]
    assert torch.equal(logits(opened(exported(site))), logits(new_model()))
    with pytest.raises(tierctl.Unsupported, match=r"no adapter files for lora: .*FSDP1.*--tensors-only"):
        exported(site, "--key", "lora")
    assert list(tree(exported(site, "--key", "lora", "--tensors-only"))) == ["model.safetensors"]


ON_TWO_RANKS = """
    from support.huggingface import new_model, new_tokenizer, with_lora

    def sharded(model):
        for part in (*(m for m in model.modules() if type(m).__name__ == "GPT2Block"), model):
            fully_shard(part, mesh=init_device_mesh("cpu", (size,)))
        return model

    state = {
        "ddp": DistributedDataParallel(new_model()),
        "fsdp": sharded(new_model()),
        "lora": sharded(with_lora(new_model(), modules_to_save=["ln_f"])),
        "data": {"tokenizer": new_tokenizer()},
    }
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, state)
        result = ckpt.restore(state).step
"""


def test_under_ddp_and_fsdp2_one_rank_stores_the_files(site):
    assert results_of(site, "aa", ON_TWO_RANKS) == [1, 1]
    [copy] = site.copies("lustre")
    assert [b"WordLevel" in part.read_bytes() for part in sorted(copy.glob("*.safetensors"))] == [True, False]
    for key in ("ddp", "fsdp"):
        model = opened(folder := exported(site, "--key", key))
        assert torch.equal(logits(model), logits(new_model()))
        assert (
            model.config.architectures == ["GPT2LMHeadModel"]
            and len(AutoTokenizer.from_pretrained(folder)) == 32
        )
    assert_opens_as(exported(site, "--key", "lora"), with_lora(new_model(), modules_to_save=["ln_f"]))
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        assert ckpt.restore({"fsdp": new_model(), "data": {"tokenizer": new_tokenizer()}}).step == 1


def test_a_model_in_an_accelerator(site):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(new_model())
    saved(site, {"accelerator": accelerator, "tokenizer": new_tokenizer()})
    assert torch.equal(logits(opened(folder := exported(site))), logits(model))
    assert len(AutoTokenizer.from_pretrained(folder)) == 32


def test_neither_a_save_of_another_model_nor_an_export_imports_transformers(site):
    saved(site, {"model": with_lora(new_model()), "tokenizer": new_tokenizer()})
    program = """
        import sys, torch, tierctl
        from tierctl.tools.cli import build

        build(("export",)).main(["-c", sys.argv[1], "export", "--to", sys.argv[2]], standalone_mode=False)
        with tierctl.Checkpointer(sys.argv[1]) as ckpt:
            ckpt.save(2, {"model": torch.nn.Linear(2, 2)})
        print(sys.modules.keys() & {"transformers", "peft"})
    """
    assert site.run(program, site.folder / "out").split()[-1] == "set()"
    assert sorted(tree(site.folder / "out")) == [*ADAPTER, *TOKENIZER]
