"""A driver from another package: the worked example, installed with pip, and plug-ins with faults."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import listed, restored_step, save_steps
from tierctl.errors import PolicyError
from tierctl.policies.config.load import dump_policy, load_policy

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[3] / "examples" / "plugin"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")  # A build leaves files in it.
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", *offline]
    subprocess.run([*pip, "--target", folder / "installed", source], check=True)
    return folder / "installed"


@pytest.fixture
def installed(target, monkeypatch):
    monkeypatch.syspath_prepend(target)
    monkeypatch.setenv("PYTHONPATH", str(target), prepend=os.pathsep)


def test_the_example_is_short_and_passes_the_suite(installed, tmp_path):
    assert len((EXAMPLE / "tierctl_sqlite.py").read_text().splitlines()) < 80
    shutil.copy(EXAMPLE / "test_sqlite.py", tmp_path)
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "files"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_policy_names_the_example_and_the_mover_fills_its_tier(installed, site):
    site.policy(host={}, nvme={"driver": "sqlite", "lock_wait": 20, "keep": {"last": 1}})
    save_steps(site, [1, 2])
    site.wipe("host")
    assert site.root("nvme").read_bytes().startswith(b"SQLite")
    assert listed(site) == {2: ["nvme"]}
    assert restored_step(site) == 2


@pytest.mark.parametrize(
    ("option", "complaint"),
    [
        ({"lock_wiat": 1}, 'did you mean "lock_wait"'),
        ({"lock_wait": "long"}, r"run.yaml:\d+: .*valid number"),
    ],
)
def test_its_options_are_checked_with_the_policy(installed, site, option, complaint):
    with pytest.raises(PolicyError, match=complaint):
        load_policy(site.policy(nvme={"driver": "sqlite", **option}))


@pytest.fixture
def register(tmp_path, monkeypatch):
    def register(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        (info := tmp_path / f"{name}-0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[tierctl.drivers]\n{name} = {name}:It\n")
        monkeypatch.syspath_prepend(tmp_path)

    return register


@pytest.mark.parametrize(
    ("name", "source", "complaint"),
    [
        ("dependent", "import its_client", "cannot be loaded: No module named 'its_client'"),
        ("unrelated", "class It: pass", "not a subclass of Driver"),
        ("partial", "from tierctl.tiers.driver import Driver as It", "lacks the methods delete, list, read"),
    ],
)
def test_a_faulty_plug_in_is_named_and_harms_only_its_users(site, register, name, source, complaint):
    register(name, source)
    load_policy(site.policy(nvme={}))
    with pytest.raises(PolicyError, match=f'driver "{name}" .*{complaint}'):
        load_policy(site.policy(nvme={"driver": name}))


def test_a_secret_option_reaches_the_mover_but_not_the_stored_policy(site, register):
    source = """
from pydantic import SecretStr
from tierctl.tiers.driver import Options
from tierctl.tiers.drivers.posix import SharedDriver
class Keys(Options):
    token: SecretStr | None = None
class It(SharedDriver):
    options_type = Keys
"""
    register("guarded", source)
    policy = load_policy(site.policy(nvme={"driver": "guarded", "token": "top-secret"}))
    assert load_policy(policy.as_data()).tiers[0].driver_options.token.get_secret_value() == "top-secret"
    assert "top-secret" not in dump_policy(policy)
