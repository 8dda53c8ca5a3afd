"""A loop that saves with torch.distributed.checkpoint, and needs only its writer and reader changed.

    torchrun --standalone --nproc-per-node 2 examples/dcp_async_save.py configs/laptop.yaml

The model and its task are those of fsdp2_torchrun.py.
"""

import argparse

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from fsdp2_torchrun import digest_of, init_distributed, loss_of, say, sharded_model
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import tierctl
from tierctl.integrations.dcp import Reader, Writer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("policy", help="the run's YAML file")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    device = init_distributed()
    group = dist.new_group(backend="gloo")  # DCP's background thread needs a process group of its own.
    model = sharded_model(device, width=16)
    optim = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def state_dict() -> dict[str, object]:
        weights, moments = get_state_dict(model, optim)
        return {"model": weights, "optim": moments, "rng": tierctl.RNG()}

    with tierctl.Checkpointer(arguments.policy) as ckpt:
        saving = None
        if ckpt.has_checkpoint():
            dcp.load(state := state_dict(), storage_reader=Reader(ckpt), process_group=group)
            set_state_dict(model, optim, model_state_dict=state["model"], optim_state_dict=state["optim"])
            say(f"resumed step {ckpt.restored.step} from {ckpt.restored.tier}")
        for step in range(ckpt.restored.step + 1 if ckpt.restored else 1, arguments.steps + 1):
            loss = loss_of(model, device)
            loss.backward()
            optim.step()
            optim.zero_grad()
            say(f"step {step} loss {loss.item()}")
            if step % 10 == 0:
                if saving:
                    saving.result()
                saving = dcp.async_save(state_dict(), storage_writer=Writer(ckpt, step), process_group=group)
        if saving:
            saving.result()
        # Compute this inside the block: gloo can abort a process that exits right after a collective.
        digest = digest_of(model)

    say(f"weights {digest}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
