"""The stage that saves an FSDP2 model, resumes it in a new process, and compares the two bit for bit."""

import hashlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel

import tierctl
from benchmarks.gpu_check.model import transformer
from benchmarks.gpu_check.settings import Settings
from benchmarks.states import State, device

WIDTH, SAVED_STEP, LAST_STEP = 256, 3, 6


def check_resume(settings: Settings) -> None:
    os.environ.update(CUBLAS_WORKSPACE_CONFIG=":4096:8", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend, undisturbed = _job(settings, is_resumed=False)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        _, resumed = process.submit(_job, settings, is_resumed=True).result()
    verdicts = {mode: "bit-equal" if resumed[mode] == undisturbed[mode] else "DIFFERENT" for mode in resumed}
    settings.record("resume", f"on {backend}: " + ", ".join(f"{mode} {v}" for mode, v in verdicts.items()))
    if resumed != undisturbed:
        raise SystemExit(f"the resumed job gave {resumed}, and the undisturbed one {undisturbed}")


def _job(settings: Settings, *, is_resumed: bool) -> tuple[str, dict[str, list[str]]]:
    """Returns the backend, and for each kind of snapshot the losses after the save and the last weights."""
    torch.use_deterministic_algorithms(True)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, (settings.disk / f"store-{is_resumed}").as_uri(), rank=0, world_size=1)
    results = {}
    for snapshot in ("eager", "lazy"):
        state = _sharded_state(seed=int(is_resumed))
        with tierctl.Checkpointer(settings.policy(snapshot, snapshot, drains=True)) as ckpt:
            if is_resumed:
                restored = ckpt.restore(state)
                assert restored and restored.step == SAVED_STEP, restored
            else:
                _train(state, SAVED_STEP)
                ckpt.save(SAVED_STEP, state)
            results[snapshot] = [*_train(state, LAST_STEP - SAVED_STEP), _digest_of(state["model"])]
    dist.destroy_process_group()
    return backend, results


def _sharded_state(seed: int) -> State:
    torch.manual_seed(seed)
    model, mesh = transformer(WIDTH, 2), init_device_mesh(device().type, (1,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return {"model": model, "optim": torch.optim.AdamW(model.parameters()), "rng": tierctl.RNG()}


def _train(state: State, steps: int) -> list[str]:
    """Returns the losses. The input and the dropout come from the device's generator."""
    losses = []
    for _ in range(steps):
        batch = torch.randn(4, 16, WIDTH, device=device())
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels need not be deterministic.
            loss = (state["model"](batch) - batch.roll(1, 1)).square().mean()
            loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
        losses.append(loss.item().hex())
    return losses


def _digest_of(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for weights in model.state_dict().values():
        digest.update(weights.to_local().cpu().numpy())
    return digest.hexdigest()
