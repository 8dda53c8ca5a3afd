"""An engine refuses a changed model, whose weights the plain model takes before DeepSpeed wraps it."""

import pytest

from support.frameworks import results_on

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

PROGRAM = """
    from frameworks.deepspeed.job import *
    from support.changed_models import layers

    def engine_of(model):
        return new_engine("2 bf16", model=model, groups=lambda model: [{"params": list(model.parameters())}])

    swap = {"model.weights.a": "model.weights.b", "model.weights.b": "model.weights.a"}
    cases = [
        (dict(embed=6, a=4, b=4), dict(rename=swap)),
        (dict(embed=6, a=4, c=4), dict(rename={"model.b": "model.c"})),
        (dict(embed=9, a=4, b=4), dict(resize=["model.embed"])),
        (dict(embed=6, a=4), dict(strict=False)),
    ]
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, {"model": engine_of(saved := layers(0, embed=6, a=4, b=4))})
        for rows, changes in cases:
            with pytest.raises(tierctl.Mismatch, match="do not apply inside model"):
                ckpt.restore({"model": engine_of(layers(1, **rows))}, **changes)
        same = engine_of(layers(1, embed=6, a=4, b=4))
        assert not ckpt.restore({"model": same}, strict=False, resize=["model.embed"]).missing
        plain = layers(1, embed=9, c=4).bfloat16()
        ckpt.restore({"model": plain}, rename={"model.b": "model.c"}, resize=["model.embed"], strict=False)
    assert torch.equal(plain["embed"].weight[:6], saved["embed"].weight)
    assert torch.equal(plain["c"].weight, saved["b"].weight)
"""


def test_an_engine_refuses_changes_and_the_plain_model_takes_them(site):
    site.policy(lustre={})
    results_on(site, "ab", PROGRAM)
