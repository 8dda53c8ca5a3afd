"""Score each checkpoint of a run from another machine, so that the policy's `best` rule keeps the winner.

    torchrun --standalone --nproc-per-node 2 examples/fsdp2_torchrun.py examples/evaluation_service.yaml
    python examples/evaluation_service.py examples/evaluation_service.yaml

It needs only the shared tier. It keeps no state of its own: a checkpoint is done once it has the metric, so
the service can be killed and started again at any time. For your own model, replace `score`.
"""

import argparse
import logging
import time
from collections import Counter

import torch
from fsdp2_torchrun import loss_of, new_model

import tierctl

METRIC = "val_loss"
ATTEMPTS = 3
"""How often loading and scoring a checkpoint may fail. It is then left out until the next start."""

log = logging.getLogger("evaluation")


@torch.no_grad()
def score(weights: dict[str, torch.Tensor]) -> float:
    """Returns the loss of fsdp2_torchrun.py's model on a fixed set of batches."""
    model = new_model(width=weights["0.weight"].shape[1]).eval()
    model.load_state_dict(weights)
    torch.manual_seed(12345)
    return torch.stack([loss_of(model, torch.device("cpu")) for _ in range(8)]).mean().item()


def serve(source: str, tier: str | None, until_finished: bool, retry_delay: float) -> list[str]:
    """Scores checkpoints as they come. Once training has finished, returns those that it has given up."""
    run = tierctl.Run(source)
    failures = Counter[str]()
    unsaved: dict[str, float] = {}  # A score outlasts an outage that keeps it from being stored.
    while True:
        for checkpoint in run.watch(tier, until_finished=until_finished):
            id = checkpoint.id
            if METRIC in checkpoint.metrics or checkpoint.diverged or failures[id] == ATTEMPTS:
                continue
            try:
                if id not in unsaved:
                    log.info("scoring %s", id)
                    unsaved[id] = score(tierctl.load(source, id, keys="model")["model"])
                run.annotate(id, {METRIC: unsaved[id]})  # A NaN is stored too, and never wins.
                log.info("%s has %s=%.4f", id, METRIC, unsaved.pop(id))
            except Exception as error:
                if id not in unsaved:  # Storing a score is tried for as long as its checkpoint exists.
                    failures[id] += 1
                if isinstance(error, tierctl.NotFound):
                    log.warning("%s is gone: %s", id, error)
                else:  # An outage may end, and a mover may repair a damaged copy.
                    log.warning("%s failed: %r", id, error)
                    time.sleep(retry_delay)
                break
        else:
            return [id for id, count in failures.items() if count == ATTEMPTS]
        # After a failure, a new watch waits for the tier, and begins with what is still stored there.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", help="the run's YAML file, or its folder or URL on the shared tier")
    parser.add_argument("--tier", help="the tier to watch; by default the first shared one")
    parser.add_argument("--until-finished", action="store_true", help="exit once training has finished")
    parser.add_argument("--retry-delay", type=float, default=30, help="seconds to wait after a failure")
    arguments = parser.parse_args()

    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    if unscored := serve(arguments.run, arguments.tier, arguments.until_finished, arguments.retry_delay):
        raise SystemExit(f"these checkpoints could not be scored: {', '.join(unscored)}")


if __name__ == "__main__":
    main()
