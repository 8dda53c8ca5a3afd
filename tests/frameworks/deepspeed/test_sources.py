"""An engine starts from a checkpoint that another tool has written."""

import pytest

from support.frameworks import results_on

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def test_an_engine_takes_weights_master_weights_moments_and_step_and_is_requeued(site):
    program = """
        import torch.distributed.checkpoint as dcp
        from frameworks.deepspeed.job import *
        from safetensors.torch import save_model
        from torch.distributed.checkpoint.state_dict import get_state_dict

        model = Model(extra=False)
        optim = torch.optim.AdamW(two_groups(model), lr=0.01, weight_decay=0.1)
        for _ in range(3):
            model(torch.arange(VOCABULARY)).backward()
            optim.step()
        weights, named = get_state_dict(model, optim)
        dcp.save({"model": weights, "optim": named}, checkpoint_id=f"{folder}/step-3")
        if rank == 0:
            torch.save({"model": weights, "optimizer": optim.state_dict(), "step": 3}, f"{folder}/a.pt")
            save_model(model, f"{folder}/a.safetensors")
        dist.barrier()
        trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
        keys = "exp_avg", "exp_avg_sq"
        moments = {name: {key: optim.state[p][key] for key in keys} for name, p in trained.items()}

        def started(kind, source):
            engine = new_engine(kind, model=Model(seed=1, extra=False))
            with tierctl.Checkpointer(policy) as ckpt:
                return engine, ckpt.restore({"model": engine}, source=f"{folder}/{source}")

        for kind, source in cases:
            engine, restored = started(kind, source)
            found, dtype = whole(engine), torch.bfloat16 if "bf16" in kind else torch.float32
            assert_same(found["weights"], {k: v.to(dtype) for k, v in model.state_dict().items()}, kind)
            assert_same(found["master"], {name: each.detach() for name, each in trained.items()}, kind)
            assert_same(found["moments"], moments, kind)
            assert (restored.missing, found["steps"], found["counters"]) == ([], {3}, (3, 3 * BATCH, 0)), kind
            assert found["scheduler"] == whole(train(new_engine("0 fp32"), 3))["scheduler"]
            assert whole(train(engine))["steps"] == {4}

        # DeepSpeed's functions give wrong master weights with round_robin, so this compares the next step.
        stepped = [weights_of(train(started(kind, "a.pt")[0])) for kind in ("2 fp32", "2 fp32 round_robin")]
        torch.testing.assert_close(*stepped)

        engine, restored = started("3 bf16", "a.safetensors")
        assert (restored.step, restored.missing) == (0, ["model.optimizer"])
        assert_same(safe_get_full_fp32_param(engine.module.up.weight), model.up.weight.detach())
        with tierctl.Checkpointer(policy) as ckpt:
            ckpt.save(1, {"model": train(engine)})
        assert_same(whole(started("3 bf16", "deleted")[0]), whole(engine))
    """
    site.policy(lustre={})
    cases = [("0 fp32", "a.pt"), ("2 bf16", "a.pt"), ("3 bf16 sub_groups", "step-3")]
    cases += [("2 fp32 offload DeepSpeedCPUAdam", "step-3")]
    results_on(site, "ab", program, folder=str(site.folder), cases=cases)


def test_a_trainers_zero_partitions_are_never_left_out_by_default(site):
    program = """
        from frameworks.deepspeed.job import *
        from support.huggingface import new_model, new_trainer

        config = config_of("2 fp32")
        config |= dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto")
        settings = {"max_steps": 2, "save_steps": 2, "optim": "adamw_torch", "deepspeed": config}
        (old := new_trainer(folder, ranks=2, **settings)).train()
        dist.barrier()
        state = {"model": (model := new_model()), "optim": torch.optim.AdamW(model.parameters())}
        with tierctl.Checkpointer(policy) as ckpt:
            with pytest.raises(tierctl.Mismatch, match="checkpoint-2/global_step2, in a form .* skip="):
                ckpt.restore(state, source=f"{folder}/checkpoint-2")
            assert ckpt.restore(state, source=f"{folder}/checkpoint-2", skip="optim").step == 2
        assert_same(model.state_dict(), old.model.state_dict())
    """
    site.policy(lustre={})
    results_on(site, "ab", program, folder=str(site.folder / "out"))


def test_deepspeeds_own_checkpoint_moves_in_through_the_engine(site):
    program = """
        from frameworks.deepspeed.job import *

        (old := train(new_engine("3 bf16"), 2)).save_checkpoint(folder)
        for seed in (1, 2):
            engine = new_engine("3 bf16", seed)
            with tierctl.Checkpointer(policy) as ckpt:
                if (restored := ckpt.restore({"model": engine})) is None:
                    engine.load_checkpoint(folder)
                ckpt.save(train(engine).global_steps, {"model": engine})
        assert restored.step == 3
        assert_same(whole(engine)["moments"], whole(train(old, 2))["moments"])
    """
    site.policy(lustre={})
    results_on(site, "ab", program, folder=str(site.folder / "old"))
