"""A plain loop starts from a checkpoint that torchtitan's own checkpointer has written."""

import pytest

from support.frameworks import results_on, two_tiers

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


def test_an_ordinary_optimizer_takes_the_flat_state_of_torchtitans_folder(site):
    two_tiers(site)
    program = """
        from frameworks.torchtitan.job import *

        def plain(steps, seed, folder):
            config = new_config(policy, steps, seed)
            config.checkpointer = CheckpointManager.Config(folder=folder, last_save_model_only=False)
            return trained(config)

        expected = whole_state(plain(2, 0, "old"))
        model = plain(1, 1, "other").model_parts[0]
        state = {"model": model, "optim": (optim := torch.optim.AdamW(model.named_parameters()))}
        with tierctl.Checkpointer(policy) as ckpt:
            restored = ckpt.restore(state, source=f"{output_of(policy)}/old/step-2")
        assert (restored.step, restored.missing) == (2, [])
        assert_same(gathered(dict(model.named_parameters())), expected["weights"])
        moments = gathered(moments_of([optim]))
        assert_same(dict(sorted(moments.items())), dict(sorted(expected["moments"].items())))
        assert optim.param_groups[0]["lr"] == expected["rates"][0]
    """
    results_on(site, "ab", program)
