"""Adds the examples of CONTRIBUTING.md to a copy of the package, and uses each."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.commands import save_steps
from support.manual import ROOT

pytestmark = pytest.mark.slow

FILES = re.compile(r"This is `(\S+)`[^`]*```python\n(.*?)```", re.S)
REGISTRATIONS = re.compile(r"Register it in `(\S+)`, under `(\w+)`[^`]*```text\n(.*?)```", re.S)
PUBLIC_MODULE = re.compile(r"import it from `src/tierctl/(\S+)`[^`]*```text\n(.*?)```", re.S)

TRAIN = """
from types import SimpleNamespace
import torch
from tierctl.integrations.hooks import TieredCallback

model = torch.nn.Linear(2, 2)
trainer = SimpleNamespace(model=model, optim=torch.optim.SGD(model.parameters()), step=0, should_stop=False)
for last in (2, 4):
    callback, trainer.step = TieredCallback("run.yaml"), 0
    callback.on_start(trainer)
    print(trainer.step)
    while trainer.step < last:
        trainer.step += 1
        callback.on_step_end(trainer)
    callback.on_end(trainer)
"""


def extended_package(folder):
    page = (ROOT / "CONTRIBUTING.md").read_text()
    package = shutil.copytree(ROOT / "src/tierctl", folder / "tierctl")
    shutil.copy(find_spec("tierctl._native").origin, package)
    files, registrations = FILES.findall(page) + PUBLIC_MODULE.findall(page), REGISTRATIONS.findall(page)
    assert (len(files), len(registrations)) == (5, 3)
    for name, text in files:
        (package / name).write_text(text)
    for name, table, line in registrations:
        text, count = re.subn(rf"(?m)^{table} = .\n", rf"\g<0>{line}", (package / name).read_text())
        assert count == 1
        (package / name).write_text(text)


def test_each_example_works_after_the_steps_that_the_page_gives(site):
    extended_package(site.folder / "extended")
    # With -S, the import hook of an editable install cannot supply the original package.
    paths = [site.folder / "extended", *(path for path in sys.path if Path(path).name == "site-packages")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

    def python(*arguments):
        command = [sys.executable, "-S", *arguments]
        done = subprocess.run(command, cwd=site.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    site.policy(lustre={})
    save_steps(site, [1, 2, 3])
    site.policy(lustre={"driver": "gpfs", "keep": {"first": 1, "last": 1}})
    python("-m", "tierctl", "prune")
    assert site.steps("lustre") == [1, 3]
    assert python("-m", "tierctl", "count") == ["2"]

    site.policy(save={"every": "2 steps"}, run="other", lustre={})
    assert python("-c", TRAIN) == ["0", "2"]
