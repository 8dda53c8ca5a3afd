"""Every line of the manual's shell examples, typed into a shell."""

import re
import shutil

import pytest
import torch

import tierctl
from support.commands import write_folder
from support.manual import ROOT, examples, type_in, without_framework_examples

pytestmark = pytest.mark.slow

EXAMPLES = without_framework_examples(examples("sh"))
PAGES = sorted({example.page for example in EXAMPLES} - {"quickstart", "runbook", "tasks"})
SRUN = '#!/bin/sh\nshift\nfor task in 0 1; do SLURM_PROCID=$task SLURM_STEP_NUM_TASKS=2 "$@" || exit; done\n'
TRAIN = """
import torch, tierctl
with tierctl.Checkpointer("run.yaml") as ckpt:
    state = {"model": {"weight": torch.zeros(4)}}
    restored = ckpt.restore(state)
    for step in range(restored.step + 1 if restored else 1, 21):
        state["model"]["weight"] += step
        if ckpt.due(step):
            ckpt.save(step, state)
"""


def prepare(site, s3, page):
    """A run and the files that the examples name. Returns replacements for the paths of a real site."""
    archive = s3.tier(promote="nightly", keep={"daily": 7})
    if page == "drill":  # It starts the script once for each tier.
        site.policy(lustre={})
    else:
        site.policy(run="llama", host={}, nvme={"keep": {"last": 2}}, lustre={}, archive=archive)
    with tierctl.Checkpointer(site.policy_file) as ckpt:
        for step in () if page == "import" else (500, 5000):
            state, pin = {"model": {"weight": torch.ones(4)}}, "v1.0" if page == "nightly" else None
            ckpt.save(step, state, pin=pin if step == 500 else None)
    write_folder(site.folder / "out/checkpoint-500")
    write_folder(
        site.folder, **{"train.py": TRAIN.encode(), "config.json": b"{}", "bin__srun": SRUN.encode()}
    )
    (site.folder / "bin/srun").chmod(0o755)
    shutil.copytree(ROOT / "configs", site.folder / "configs")
    return {
        "/shared/policies": str(site.folder),
        "/var/lib/prometheus/node-exporter": str(site.folder),
        "s3://bucket/ckpt": archive["path"],
        "--until 2027-03-01": "--until 90d",
        "--days 76": "--days 2",
        "tierctl init ": "tierctl init new.yaml ",  # run.yaml exists.
        "bench --to": "bench --size 1MB --to",
    }


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_of_a_page_work_in_their_order(site, s3, page):
    text = "".join(example.text for example in EXAMPLES if example.page == page)
    for real, here in prepare(site, s3, page).items():
        text = text.replace(real, here)
    # Targets are only looked up, and tests/release and test_plugin.py do the installing.
    text = re.sub(
        r"^make ",
        f"make -C {ROOT} --dry-run ",
        re.sub(r"^pip install .*\n", "", text, flags=re.M),
        flags=re.M,
    )
    type_in(site, text, AWS_ENDPOINT_URL=s3.endpoint)
