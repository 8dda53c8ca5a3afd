"""The page's code and the example work as they are written."""

import os
import re
import sys

import pytest

from support.commands import listed
from support.frameworks import results_on, two_tiers
from support.manual import code_of
from support.torchrun import EXAMPLES, Launch

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

RECIPE = """
from frameworks.torchtitan.job import recipe

def my_recipe():
    return recipe(steps=4, layers=1)

"""


def test_the_recipe_and_the_command_of_the_page_save_to_the_tiers(site):
    two_tiers(site)
    (site.folder / "my_recipes.py").write_text(RECIPE + code_of("torchtitan#torchtitan"))
    program = """
        import runpy, shlex, sys
        import frameworks.torchtitan.job
        os.chdir(os.path.dirname(policy))
        sys.path.insert(0, os.getcwd())
        words = shlex.split(command)
        sys.argv = words[words.index("-m") + 1 :]
        runpy.run_module(sys.argv[0], run_name="__main__")
    """
    results_on(site, "ab", program, command=code_of("torchtitan#torchtitan", "sh"))
    assert sorted(listed(site)) == [3, 4]
    assert os.listdir(site.folder / "outputs/checkpoint") == ["step-4"]


def test_the_example_runs_under_torchrun_and_resumes(site):
    two_tiers(site)
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += [EXAMPLES / "torchtitan_llama.py", site.policy_file, "--steps=4", "--output", site.folder]

    def run():
        lines = Launch(site, (command, {})).finish()
        return [line for line in lines if re.match("resumed|weights", line)]

    [weights] = run()
    assert run() == ["resumed step 4 from lustre", weights]
