"""A checkpoint is read without the training code, and reading its weights reads only their bytes."""

import re
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import tierctl
from support.proxy import Proxy
from support.ranks import results_of
from support.training import assert_same

pytestmark = pytest.mark.slow

MIB = 1 << 20
TRAINING = """
    import enum, sys, torch, tierctl

    class Config:
        def __init__(self, width):
            self.width = width

    class Phase(enum.Enum):
        WARM = "warm"

    class Model(torch.nn.Linear):
        def get_extra_state(self):
            return Config(1)

    tierctl.register(Config, lambda c: {"width": c.width, "sizes": [c.width]}, lambda d: Config(d["width"]))
    Scale = type("Scale", (), {})
    tierctl.register(Scale, lambda _: {"factor": torch.ones(2)}, print, name="scale")
    torch.manual_seed(0)
    state = {"model": Model(2, 2), "config": Config(2), "by": {Config(3): 1}, "set": {Config(4)}}
    with tierctl.Checkpointer(sys.argv[1]) as ckpt:
        ckpt.save(1, state | {"scale": Scale(), "phase": Phase.WARM})
"""


def test_an_unregistered_value_comes_back_as_its_plain_data(site):
    policy = site.policy(lustre={})
    site.run(TRAINING, forked=True)
    torch.manual_seed(0)
    weights = dict(torch.nn.Linear(2, 2).state_dict())

    def plain(width):
        return {"width": width, "sizes": [width]}

    def hashable(width):
        return ("width", width), ("sizes", (width,))

    found = tierctl.load(policy)
    assert_same(dict(found.pop("model")), weights | {"_extra_state": plain(1)})
    rest = {"config": plain(2), "by": {hashable(3): 1}, "set": {hashable(4)}}
    assert_same(found, rest | {"scale": {"factor": torch.ones(2)}, "phase": "warm"})

    site.cli("export", "--to", "weights")
    assert_same(
        dict(sorted(load_file(site.folder / "weights/model.safetensors").items())),
        dict(sorted(weights.items())),
    )
    site.cli("export", "--format", "dcp", "--to", "dcp")
    dcp_to_torch_save(site.folder / "dcp", site.folder / "dcp.pt")
    exported = torch.load(site.folder / "dcp.pt", weights_only=False)
    assert exported["config"] == plain(2) and exported["scale"]["factor"].tolist() == [1, 1]
    assert torch.equal(exported["model"]["weight"], weights["weight"])

    with tierctl.Checkpointer(policy) as ckpt, pytest.raises(tierctl.Mismatch, match="register for that"):
        ckpt.restore({"config": None})


SAVE = """
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1024, 512, bias=False) for _ in range(6)))
    weights = {key: value.clone() for key, value in model.state_dict().items()}
    if kind == "fsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    optim = torch.optim.AdamW(model.parameters())
    for p in model.parameters():
        optim.state[p] = {"step": torch.tensor(1.0), "exp_avg": p.detach() * 2, "exp_avg_sq": p.detach() * 3}
    model = DistributedDataParallel(model) if kind == "ddp" else model
    with tierctl.Checkpointer(policy) as ckpt:
        ckpt.save(1, {"before": torch.randn(1 << 20), "model": model, "optim": optim})
    result = weights["5.weight"].sum().item()
"""


@pytest.mark.parametrize(
    ("kind", "nodes", "storage"),
    [
        ("plain", "a", "folder"),
        ("fsdp", "aa", "zstd"),
        ("fsdp", "aa", "s3"),
        pytest.param("ddp", "aa", "folder", marks=pytest.mark.long),
    ],
)
def test_reading_the_weights_reads_only_their_bytes(site, request, kind, nodes, storage):
    with ExitStack() as stack:
        if storage == "s3":
            server = request.getfixturevalue("s3")
            proxy = stack.enter_context(Proxy(server.endpoint))
            policy = site.policy(lustre=server.tier(endpoint_url=proxy.endpoint))

            def total():
                gets = [e for e in proxy.seen if e.method == "GET" and ".safetensors" in e.path]
                ranges = [
                    re.findall(r"\d+", {k.lower(): v for k, v in e.headers.items()}["range"]) for e in gets
                ]
                return sum(int(last) - int(first) + 1 for first, last in ranges)
        else:
            policy = site.policy(lustre={"faulty": True, "compress": "zstd" if storage == "zstd" else "none"})
            fault = site.fault("lustre", "note", on="got", name="*.safetensors*")

            def total():
                return sum(call.size for call in fault.calls)

        expected = results_of(site, nodes, SAVE, kind=kind)[0]

        def restore():
            model = torch.nn.Sequential(*(torch.nn.Linear(1024, 512, bias=False) for _ in range(6)))
            with tierctl.Checkpointer(policy) as ckpt:
                ckpt.restore({"model": model, "optim": None, "before": None}, only="model")
            assert model[5].weight.sum().item() == expected

        readers = {
            "load": lambda: tierctl.load(policy, keys="model"),
            "restore": restore,
            "export": lambda: site.cli("export", "--to", "weights"),
            "export as dcp": lambda: site.cli("export", "--format", "dcp", "--key", "model", "--to", "dcp"),
        }
        read = {}
        for name, reader in readers.items():
            before = total()
            reader()
            read[name] = (total() - before) / MIB
    # The weights are 12 MiB of 40. A read is widened to the checksums' chunks of 1 MiB, once in each part.
    assert all(9 < size <= 12 + len(nodes) for size in read.values()), read
