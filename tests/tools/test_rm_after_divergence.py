import torch

import tierctl


def test_rm_latest_does_not_take_the_healthy_checkpoint_for_the_diverged_one(site):
    model = torch.nn.Linear(2, 2)
    with tierctl.Checkpointer(site.policy(lustre={})) as ckpt:
        for step in (1, 2):
            ckpt.save(step, {"model": model}).wait()
            model.weight.data.fill_(torch.nan)
    assert '"tierctl rm 2"' in site.cli("rm", "latest", status=1).stderr
    site.cli("rm", 2)
    site.cli("rm", "latest")
    assert not site.steps("lustre")
