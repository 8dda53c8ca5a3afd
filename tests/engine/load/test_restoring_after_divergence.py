"""`latest` is the newest healthy checkpoint."""

import math

import torch

import tierctl


def model_at(step, *, diverged=False):
    model = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.weight, math.nan if diverged else step)
    return {"model": model}


def restored(site, *arguments, **options):
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        return ckpt.restore(model_at(0), *arguments, **options).step


def test_latest_is_the_newest_healthy_checkpoint_everywhere(site, caplog):
    policy = site.policy(lustre={})
    with tierctl.Checkpointer(policy) as ckpt:
        for step in (1, 2, 3, 4):
            ckpt.save(step, model_at(step, diverged=step > 2))
    caplog.clear()
    assert restored(site) == 2 and tierctl.load(policy)["model"]["weight"].eq(2).all()
    assert ["step 4 has diverged (model.weight" in warning for warning in caplog.messages] == [True] * 2
    for command in (["restore", "--to", "out"], ["show"]):
        done = site.cli(*command)
        assert "step-00000002" in done.stdout and "step 2 counts as the latest" in done.stderr
    assert restored(site, 3) == 3 and "step 3 has diverged" in caplog.text

    site.policy(run="next", lustre={})
    assert restored(site, source=site.root("lustre") / "run") == 2
    site.policy(lustre={})
    site.flip("lustre", 2)
    assert restored(site) == 1
    site.flip("lustre", 1)
    assert restored(site) == 4 and "no healthy checkpoint can take its place" in caplog.text


def test_a_job_saves_the_diverged_steps_again(site, caplog):
    with tierctl.Checkpointer(site.policy(lustre={"keep": {"last": 2}})) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, model_at(step, diverged=step > 1))
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        assert ckpt.restore(model_at(0)).step == 1
        for step in (2, 3):
            ckpt.save(step, model_at(step)).wait()
    caplog.clear()
    assert restored(site) == 3 and site.steps("lustre") == [2, 3] and not caplog.text
