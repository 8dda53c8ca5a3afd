"""DeepSpeed's own Adam optimizers. The first run compiles their kernels, which takes a few minutes."""

import pytest

from support.frameworks import results_on

pytestmark = [pytest.mark.long, pytest.mark.timeout(1500)]


def test_cpu_adam_resumes_and_rolls_back_exactly(site):
    program = """
        from frameworks.deepspeed.job import *

        def new_engines(seed):
            return {k: new_engine(f"{k} offload DeepSpeedCPUAdam", seed) for k in ("2 fp32", "3 bf16")}

        engines = new_engines(0)
        with tierctl.Checkpointer(policy) as ckpt:
            # From step 19 on, the kernel's running product of 0.999 differs from pow(0.999, step).
            ckpt.save(20, {kind: train(engine, 20) for kind, engine in engines.items()})
            expected = {kind: whole(train(engine, 2)) for kind, engine in engines.items()}
            for targets in (new_engines(1), engines):
                ckpt.restore(targets)
                assert_same({kind: whole(train(engine, 2)) for kind, engine in targets.items()}, expected)
    """
    site.policy(lustre={})
    results_on(site, "ab", program)


def test_fused_adam_restores_into_flat_buffers_and_into_cpu_adam(site):
    program = """
        from frameworks.deepspeed.job import *

        source = train(new_engine("3 bf16 FusedAdam"), 3)
        flat = new_engine("0 bf16 FusedAdam", seed=1)
        assert type(flat.optimizer).__name__ == "FP16_Optimizer"
        offloaded = new_engine("2 bf16 offload DeepSpeedCPUAdam", seed=2)
        with tierctl.Checkpointer(policy) as ckpt:
            for step, (saved, restored) in enumerate([(source, flat), (flat, offloaded)]):
                ckpt.save(step, {"model": saved})
                ckpt.restore({"model": restored})
        for engine in (source, offloaded):
            engine.module.counter.mean.zero_()
        assert_same(whole(offloaded), whole(source))
        assert whole(train(offloaded))["steps"] == {4}
        train(flat)
    """
    site.policy(lustre={})
    results_on(site, "ab", program)
