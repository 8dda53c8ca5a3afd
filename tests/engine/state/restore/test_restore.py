import json

import torch

import tierctl
from support.training import new_state, train

JOB = """
    import gc, json, sys
    import torch, tierctl
    from support.training import new_state, train

    def megabytes(field):
        (line,) = (line for line in open("/proc/self/status") if line.startswith(field))
        return int(line.split()[1]) / 1024

    def growth(state):
        "How far a restore raises the resident memory at its peak, and for good."
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        before = megabytes("VmRSS")
        ckpt.restore(state, only=list(state))
        return megabytes("VmHWM") - before, megabytes("VmRSS") - before

    gc.disable()
    with tierctl.Checkpointer(sys.argv[1]) as ckpt:
        small = new_state(seed=1)
        ckpt.restore(small, only=list(small))
        measured = {"losses": train(small, 3)}
        large = torch.nn.Linear(5000, 5000, bias=False)
        moments = torch.optim.AdamW(large.parameters())
        measured["model"] = growth({"large": large})
        measured["fresh optimizer"] = growth({"moments": moments})
        measured["used optimizer"] = growth({"large": large, "moments": moments})
        measured["sums"] = [t.mean().item() for t in (large.weight, moments.state[large.weight]["exp_avg"])]
    print(json.dumps(measured))
"""


def test_a_new_process_resumes_exactly_and_holds_no_second_copy(site):
    """100 MB of weights and 200 MB of moments."""
    state, large = new_state(), torch.nn.Linear(5000, 5000, bias=False)
    torch.nn.init.ones_(large.weight)
    moments = torch.optim.AdamW(large.parameters())
    moments.state[large.weight] = {
        "step": torch.tensor(1.0),
        **{name: torch.full((5000, 5000), 2.0) for name in ("exp_avg", "exp_avg_sq")},
    }
    train(state, 2)
    with tierctl.Checkpointer(site.policy(nvme={})) as ckpt:
        ckpt.save(2, {**state, "large": large, "moments": moments})
    losses = train(state, 3)

    measured = json.loads(site.run(JOB))
    assert measured["losses"] == losses
    assert measured["sums"] == [1, 2]
    for name, needed in [("model", 0), ("fresh optimizer", 200), ("used optimizer", 0)]:
        peak, lasting = measured[name]
        assert peak < needed + 90 and lasting < needed + 20, measured
