"""Isolates the tests from this machine's settings, and provides the shared fixtures."""

import gc
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from support import forking
from support import s3 as s3_support
from support.proxy import Proxy
from support.site import Site

os.environ.update(s3_support.ENVIRONMENT, GLOO_SOCKET_IFNAME="lo", PYTHONPATH=str(Path(__file__).parent))
os.environ["TIERCTL_SMART"] = "off"  # No test may ask this machine's drives.
os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # Fewer page faults for torch's large tensors.
os.environ["OMP_NUM_THREADS"] = "1"  # Tests run side by side, and torch's idle threads spin.
for name in ("TIERCTL_POLICY", "TIERCTL_NODE", "AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL"):
    os.environ.pop(name, None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Thousands of processes would each compile the package.
# A shell starts background jobs with SIGINT ignored, which the processes under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests in these folders start ranks, frameworks or compilers.
SLOW = [Path(__file__).parent / folder for folder in ("engine/distributed", "engine/integrations", "native")]


# Ranks fork with these imported if the tests of the integrations are to run.
FRAMEWORKS = (
    "lightning",
    "support.huggingface",
    "tierctl.integrations.lightning",
    "torchdata.stateful_dataloader",
)


def pytest_addoption(parser):
    parser.addoption("--no-fork", action="store_true", help="start movers and commands as new interpreters")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # Garbage collection would take a quarter of the time of the imports.
    try:
        return (yield)
    finally:
        gc.freeze()  # Otherwise each full collection walks all of torch and the frameworks.
        gc.enable()


def pytest_collection_modifyitems(items):
    for item in items:
        if any(map(item.path.is_relative_to, SLOW)):
            item.add_marker(pytest.mark.slow)
        if {"s3", "own_s3"} & set(item.fixturenames):
            item.add_marker(pytest.mark.s3)
    # Tests that need more than the usual time limit start first, so that no run ends with one busy worker.
    items.sort(key=_own_timeout, reverse=True)


def _own_timeout(item):
    marker = item.get_closest_marker("timeout")
    return marker.args[0] if marker and marker.args and marker.args[0] >= 600 else 0


def pytest_collection_finish(session):
    if any(item.path.parent.name == "integrations" for item in session.items):
        os.environ[forking.FRAMEWORKS] = " ".join(name for name in FRAMEWORKS if name in sys.modules)


@pytest.fixture(scope="session", autouse=True)
def _fork_server(pytestconfig):
    s3_support.cache_service_descriptions()
    forking.fork_movers()
    os.environ.pop(forking.SERVERS, None)
    with nullcontext() if pytestconfig.getoption("no_fork") else forking.serving_forks():
        yield


@pytest.fixture(autouse=True)
def _fresh_mover(request):
    if request.node.get_closest_marker("fresh_mover"):
        request.getfixturevalue("monkeypatch").setenv(forking.FRESH_MOVER, "1")


@pytest.fixture(autouse=True)
def _one_parameter():
    """Keeps a Parameter alive, as any training process does.

    The first save of a plain tensor searches the process for parameters. If it finds none, it also searches
    the objects that `gc.freeze` hides, which takes longer than most tests.
    """
    return sys.modules["torch"].nn.Parameter() if "torch" in sys.modules else None


@pytest.fixture
def site(tmp_path, monkeypatch):
    """The test's tiers and processes. Whatever still runs afterwards is killed."""
    monkeypatch.setenv(forking.MARKER, str(tmp_path))
    site = Site(tmp_path)
    yield site
    site.close()


def _server(tmp_path_factory, **options):
    server = s3_support.S3Server(tmp_path_factory.mktemp("s3"), **options)
    yield server
    server.stop()


@pytest.fixture(scope="session")
def moto_server(tmp_path_factory):
    yield from _server(tmp_path_factory, minio=None)


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    yield from _server(tmp_path_factory)


@pytest.fixture
def s3(request):
    """An S3 server that the tests share."""
    on_minio = s3_support.MINIO and not request.node.get_closest_marker("moto")
    return request.getfixturevalue("minio_server" if on_minio else "moto_server")


@pytest.fixture
def own_s3(tmp_path_factory):
    """A server that the test may stop."""
    yield from _server(tmp_path_factory)


@pytest.fixture
def proxy(s3):
    with Proxy(s3.endpoint) as proxy:
        yield proxy
