"""The package as users get it: a wheel, an sdist and a git URL, each in a new environment.

torch is large, so pip resolves and installs what the wheel asks for once, and the three share that.
"""

import ast
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from concurrent.futures import ThreadPoolExecutor
from email import message_from_bytes
from pathlib import Path

import pytest

from support.site import processes_with
from tierctl.tools.cli import COMMANDS

pytestmark = [pytest.mark.release, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
LAYERS = ("engine", "policies", "tiers", "tools")
SOURCES = ("wheel", "sdist", "git")
UNTRACKED = (
    ".venv/bin/python", ".tools/minio/bin/minio", ".hypothesis/examples/1", ".mypy_cache/3.10/a.json",
    "build/py/libtierctl_engine.a", "dist/tierctl-0.tar.gz", "engine/__pycache__/run.cpython-310.pyc",
    "src/tierctl/__pycache__/errors.cpython-310.pyc",
)  # fmt: skip
"""Files that development leaves in a checkout."""
OPTIONAL = {
    "accelerate",
    "deepspeed",
    "lightning",
    "megatron",
    "peft",
    "pytest",
    "torchtitan",
    "transformers",
}
"""Imported only by the integrations and by the conformance suite."""
SAVE_AND_LOAD = """
import tierctl, torch
tiers = [{"name": name, "driver": "shared", "path": name} for name in ("first", "home")]
policy, weights = {"run": "run", "tiers": tiers}, torch.rand(1 << 20)
with tierctl.Checkpointer(policy) as ckpt:
    ckpt.save(1, {"weights": weights}).wait("home")
assert torch.equal(tierctl.load(policy)["weights"], weights)
"""

_PINS = (ROOT / "constraints.txt").as_uri()  # pip would split a path at its spaces.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))}
ENVIRONMENT |= {"PIP_CONSTRAINT": _PINS, "PIP_BUILD_CONSTRAINT": _PINS}


def run(*command, cwd, **variables):
    done = subprocess.run(
        command,
        cwd=cwd,
        env=ENVIRONMENT | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def demos_in_memory():
    return set(Path("/dev/shm").glob("tierctl-demo-*"))


class Environment:
    """A new virtual environment without any package, not even pip."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))

    def pip(self, *arguments):
        return run(sys.executable, "-m", "pip", "--python", self.folder, *arguments, cwd=self.folder)

    def run(self, program, *arguments):
        path = f"{self.folder / 'bin'}{os.pathsep}{os.defpath}"
        return run(program, *arguments, cwd=self.folder, PATH=path, TMPDIR=str(self.folder))

    def leftovers(self):
        """Returns the processes and temporary files that programs run here have left."""
        return [*processes_with("TMPDIR", self.folder), *self.folder.glob("tierctl*")]

    def files(self):
        found = (self.packages / "tierctl").rglob("*")
        return {
            str(path.relative_to(self.packages)) for path in found if path.is_file() and path.suffix != ".pyc"
        }


class Release:
    """Builds and installs the package in every way, side by side. Each result is a future."""

    def __init__(self, folder, pool):
        self.folder = folder
        self.checkout = folder / "a checkout"
        self.earlier_demos = demos_in_memory()
        self.tracked = self._commit_working_tree()
        self.wheel = pool.submit(self._build, "wheel")
        self.sdist = pool.submit(self._build, "sdist")
        self.dependencies = pool.submit(self._install_dependencies)
        self.installed = {source: pool.submit(self._install, source) for source in SOURCES}
        self.demo = pool.submit(self._run_demo)

    def _commit_working_tree(self):
        """Commits a copy of the working tree, so that uncommitted changes are tested too."""
        listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
        names = {name for name in listed.split("\0") if name and os.path.lexists(ROOT / name)}
        for name in (*names, *UNTRACKED):
            (self.checkout / name).parent.mkdir(parents=True, exist_ok=True)
        for name in names:
            shutil.copy(ROOT / name, self.checkout / name, follow_symlinks=False)
        author = ("-c", "user.name=Test", "-c", "user.email=test@example.org")
        for arguments in (["init"], ["add", "."], [*author, "commit", "--message", "Release"]):
            run("git", *arguments, cwd=self.checkout, GIT_CONFIG_GLOBAL=os.devnull)
        for name in UNTRACKED:
            (self.checkout / name).touch()
        return names

    def _build(self, kind):
        out = self.folder / "dist" / kind
        run(sys.executable, "-m", "build", f"--{kind}", "--outdir", out, self.checkout, cwd=self.folder)
        [built] = out.iterdir()
        return built

    def _install_dependencies(self):
        shared = Environment(self.folder / "dependencies")
        shared.pip("install", "--no-compile", self.wheel.result())
        shared.pip("uninstall", "--yes", "tierctl")
        return shared

    def _install(self, source):
        wanted = f"git+{self.checkout.as_uri()}" if source == "git" else getattr(self, source).result()
        environment = Environment(self.folder / source)
        environment.pip("install", "--no-deps", "--no-cache-dir", wanted)
        (environment.packages / "dependencies.pth").write_text(f"{self.dependencies.result().packages}\n")
        return environment

    def _run_demo(self):
        return self.installed["wheel"].result().run("tierctl", "demo")

    def package_files(self):
        """Returns the files that an install must have, derived from the checkout's tracked files."""
        own = {name.removeprefix("src/") for name in self.tracked if name.startswith("src/tierctl/")}
        layers = {f"tierctl/{name}" for name in self.tracked if name.split("/")[0] in LAYERS}
        links = {f"tierctl/{layer}" for layer in LAYERS}
        native = f"tierctl/_native{sysconfig.get_config_var('EXT_SUFFIX')}"
        return {name for name in own | layers if "/native/" not in name} - links | {native}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with ThreadPoolExecutor(16) as pool:  # Enough for every step, since they wait for one another.
        yield Release(folder, pool)
    shutil.rmtree(folder)


def imported_packages(source):
    """Yields each imported package, including those imported inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


def test_the_wheel_holds_the_package_and_nothing_else(release):
    with zipfile.ZipFile(release.wheel.result()) as wheel:
        names = {name for name in wheel.namelist() if not name.endswith("/") and ".dist-info/" not in name}
    assert names == release.package_files()
    assert {"tierctl/py.typed", "tierctl/_native.pyi", "tierctl/tools/report/templates/style.css"} <= names


def test_the_sdist_holds_the_checkout_without_untracked_files(release):
    with tarfile.open(release.sdist.result()) as sdist:
        names = {member.name.partition("/")[2] for member in sdist if not member.isdir()}
    links = tuple(f"src/tierctl/{layer}" for layer in LAYERS)  # The back end may store them as copies.
    expected = {name for name in release.tracked if not name.startswith(links)} | {"PKG-INFO"}
    assert {name for name in names if not name.startswith(links)} == expected
    assert not [name for name in names if "__pycache__" in name]


def test_the_metadata_is_fit_for_an_index(release):
    built = release.wheel.result(), release.sdist.result()
    run(sys.executable, "-m", "twine", "check", "--strict", *built, cwd=release.folder)
    with zipfile.ZipFile(built[0]) as wheel:
        [name] = [name for name in wheel.namelist() if name.endswith(".dist-info/METADATA")]
        metadata = message_from_bytes(wheel.read(name))
    assert metadata["Name"] == "tierctl" and metadata["Summary"] and metadata["Requires-Python"]
    assert "Typing :: Typed" in metadata.get_all("Classifier")
    assert {"huggingface", "lightning", "s3fs"} <= {*metadata.get_all("Provides-Extra")}
    required = [line for line in metadata.get_all("Requires-Dist") if "extra ==" not in line]
    assert all(">=" in line for line in required), "`make test-oldest` needs a floor for each"
    shown = release.installed["wheel"].result().run("tierctl", "--version")
    assert shown == f"tierctl {metadata['Version']}\n"


def test_whatever_the_package_imports_is_installed_with_it(release):
    environment = release.installed["wheel"].result()
    sources = (path.read_bytes() for path in (environment.packages / "tierctl").rglob("*.py"))
    needed = {name for source in sources for name in imported_packages(source)} - OPTIONAL
    absent = (
        "import importlib.util, sys; print(*(n for n in sys.argv[1:] if not importlib.util.find_spec(n)))"
    )
    assert environment.run("python", "-c", absent, *needed).split() == []
    hidden = {*OPTIONAL, *LAYERS}  # If one is found, the checkout or its environment is on the path.
    assert {*environment.run("python", "-c", absent, *hidden).split()} == hidden


def test_the_installed_command_has_every_command_and_its_templates(release):
    environment = release.installed["wheel"].result()
    shown = environment.run("tierctl", "--help")
    assert all(f"\n  {name} " in shown for name in COMMANDS)
    (environment.folder / "run.yaml").write_text(
        "run: a\ntiers: [{name: disk, driver: shared, path: disk}]\n"
    )
    (environment.folder / "checkpoint-1").mkdir()
    (environment.folder / "checkpoint-1" / "weights").write_text("1")
    environment.run("tierctl", "-c", "run.yaml", "import", "checkpoint-1", "--settle", "0")
    environment.run("tierctl", "-c", "run.yaml", "report", "--to", "report.html")
    assert "<svg" in (environment.folder / "report.html").read_text()


@pytest.mark.parametrize("source", SOURCES)
def test_an_install_is_complete(release, source):
    environment = release.installed[source].result()
    assert environment.files() == release.package_files()
    environment.pip("check")


@pytest.mark.parametrize("source", ["sdist", "git"])
def test_an_install_from_source_has_the_wheels_files_and_a_working_engine(release, source):
    """The demo then needs to run only from the wheel."""
    environment, wheel = release.installed[source].result(), release.installed["wheel"].result()
    for name in environment.files():
        if not name.endswith(".so"):
            assert (environment.packages / name).read_bytes() == (wheel.packages / name).read_bytes(), name
    environment.run("python", "-c", SAVE_AND_LOAD)
    assert environment.run("tierctl", "--version") == wheel.run("tierctl", "--version")


def test_the_demo_runs_from_the_wheel_and_leaves_nothing_behind(release):
    output = release.demo.result()
    assert "restored step 20 from host" in output and "restored step 40 from archive" in output
    assert output.count("losses and weights are bit-equal") == 2 and "is sealed on lustre" in output
    assert not release.installed["wheel"].result().leftovers()
    assert demos_in_memory() <= release.earlier_demos
