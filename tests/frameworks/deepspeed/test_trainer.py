"""TieredTrainer with DeepSpeed."""

import pytest
import torch

from support.frameworks import assert_resumes_exactly, results_on
from support.huggingface import opened
from support.training import assert_same

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]

SETTING_UP = """
    from frameworks.deepspeed.job import *
    from support.huggingface import TrainerCallback, new_model, new_trainer

    def with_deepspeed(kind, *callbacks, policy=policy, seed=0, lora=False, config=None, **settings):
        model = new_model()
        if lora:
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
        for parameter in model.parameters():
            parameter.data += seed * parameter.requires_grad
        config = config_of(kind) | (config or {})
        config |= dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        settings = {"max_steps": 6, "optim": "adamw_torch", "bf16": "bf16" in kind} | settings
        folder = os.path.dirname(globals()["policy"]) + "/out"
        return new_trainer(folder, policy, *callbacks, model=model, ranks=2, deepspeed=config, **settings)

    def final(trainer):
        found = whole(trainer.model_wrapped) | {"step": trainer.state.global_step}
        return found | {"scheduler": trainer.lr_scheduler.state_dict()}
"""
OWN_OPTIMIZER = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": 5}},
}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("3 bf16", {}),
        ("2 fp32 offload", {"config": OWN_OPTIMIZER, "warmup_steps": 5}),
        ("3 fp32", {"lora": True}),
    ],
    ids=["ZeRO-3", "ZeRO-2 with DeepSpeed's scheduler", "LoRA"],
)
def test_a_killed_trainer_resumes_exactly(site, kind, settings):
    program = """
    class AfterStep(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step)

    trainer = with_deepspeed(kind, AfterStep(), seed=seed, **settings)
    trainer.train()
    result = trainer.restored and (trainer.restored.step, trainer.restored.tier), final(trainer)
    if "lora" in settings:
        weights = tierctl.load(policy)["adapter"]["weights"]
        assert weights and all("lora_" in name for name in weights)
    """
    assert_resumes_exactly(site, SETTING_UP + program, kind=kind, settings=settings)


def test_it_trains_like_the_plain_trainer_and_resumes_at_another_size_and_stage(site):
    program = """
    trainer = with_deepspeed(kind, policy=policy if is_tiered else None)
    trainer.train()
    result = final(trainer)
    """
    site.policy(lustre={})
    plain, *others = (
        results_on(site, nodes, SETTING_UP + program, kind=kind, is_tiered=is_tiered)[0]
        for nodes, kind, is_tiered in [("ab", "3 bf16", False), ("ab", "3 bf16", True), ("a", "1 bf16", True)]
    )
    for other in others:
        assert_same(other, plain)


def test_the_best_weights_are_loaded_at_the_end(site):
    program = """
    class Noting(TrainerCallback):
        def on_save(self, args, state, control, **_):
            best[state.global_step] = weights_of(trainer.model_wrapped)

    best = {}
    trainer = with_deepspeed(
        "3 bf16 persistent",
        Noting(),
        scores={2: 1, 4: 3, 6: 2},
        **dict(eval_steps=2, save_steps=2, load_best_model_at_end=True, metric_for_best_model="score"),
    )
    trainer.train()
    assert trainer.state.best_global_step == 4
    assert_same(weights_of(trainer.model_wrapped), best[4])
    """
    site.policy(lustre={})
    results_on(site, "ab", SETTING_UP + program)


def test_what_cannot_be_saved_is_refused_before_the_first_step(site):
    program = """
    class Averaging(torch.optim.SGD):
        def state_dict(self):
            return super().state_dict() | {"average": 1}

    trainer = with_deepspeed("2")
    trainer.optimizer_cls_and_kwargs = Averaging, {"lr": 0.1}
    with pytest.raises(tierctl.Unsupported, match="Averaging.*save_dir"):
        trainer.train()
    assert trainer.state.global_step == 0
    """
    site.policy(lustre={})
    results_on(site, "ab", SETTING_UP + program)


def test_an_export_opens_with_from_pretrained(site):
    from peft import PeftModel

    program = """
    trainer = with_deepspeed("3 bf16", lora=lora, max_steps=2)
    trainer.train()
    result = weights_of(trainer.model_wrapped)
    """
    for lora in (False, True):
        site.policy(run=f"lora-{lora}", lustre={})
        weights = results_on(site, "ab", SETTING_UP + program, lora=lora)[0]
        site.cli("export", "--to", folder := site.folder / f"release-{lora}")
        model = (
            PeftModel.from_pretrained(opened(site.folder / "release-False"), folder)
            if lora
            else opened(folder)
        )
        compared = {name: value for name, value in model.named_parameters() if ("lora_" in name) == lora}
        assert compared and all(torch.equal(v.float(), weights[k].float()) for k, v in compared.items())
    site.policy(run="lora-False", lustre={})
    site.cli("export", "--key", "model.master", "--to", site.folder / "master")
    assert (opened(site.folder / "release-False").dtype, opened(site.folder / "master").dtype) == (
        torch.bfloat16,
        torch.float32,
    )
