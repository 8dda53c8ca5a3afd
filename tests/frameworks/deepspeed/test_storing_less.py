"""An engine's old checkpoints age into its weights, without its optimizer."""

import pytest

from support.components import bases, steps_of_weights
from support.frameworks import results_on

pytestmark = pytest.mark.timeout(900)

PROGRAM = """
    from frameworks.deepspeed.job import *

    engine, saved = new_engine(kind), {}
    with tierctl.Checkpointer(policy) as ckpt:
        for step in (1, 2, 3):
            saved[step] = weights_of(train(engine))
            ckpt.save(step, {"model": engine})
            ckpt.wait()
    with tierctl.Checkpointer(policy) as ckpt:
        with pytest.raises(tierctl.NotFound, match=r"weights of step 1 are left \\(model.weights\\)"):
            ckpt.restore({"model": engine}, 1, only="model")
        assert_same(weights_of(engine), saved[3])
        ckpt.restore({"model": engine}, 1, only="model.weights")
        assert_same(weights_of(engine), saved[1])
        ckpt.restore({"model": (fresh := new_engine(kind, seed=1))})
        assert_same(weights_of(fresh), saved[3])
"""


@pytest.mark.parametrize("kind", ["2 bf16", pytest.param("3 bf16", marks=pytest.mark.long)])
def test_the_weights_of_an_aged_checkpoint_are_restored_and_exported(site, kind):
    site.policy({"incremental": True}, lustre={"keep": {"last": 1}, "keep_weights": {"last": 3}})
    results_on(site, "aa", PROGRAM, kind=kind)
    assert (site.steps("lustre"), steps_of_weights(site, "lustre")) == ([3], [1, 2, 3])
    assert len(bases(site, "lustre")) == 1
    assert site.json("export", 1, "--to", "out")["step"] == 1
