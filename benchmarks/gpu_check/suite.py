"""The stage that runs the tests marked `gpu`."""

import os
import re
import subprocess
import sys
from xml.etree import ElementTree

from benchmarks.gpu_check.settings import ROOT, Settings

_USES_A_GPU = re.compile(r"\bgpus\.REAL\b|mark\.gpu\b")


def run_tests(settings: Settings) -> None:
    # Collecting the other files would need every framework that the tests use.
    files = [file for file in sorted(ROOT.glob("tests/**/test_*.py")) if _USES_A_GPU.search(file.read_text())]
    summary = settings.output / "tests.xml"
    workers = min(4, len(os.sched_getaffinity(0)) // 4)
    pytest = [sys.executable, "-m", "pytest", "-m", "gpu", "--verbose", "--tb=short", "--timeout=60"]
    pytest.append("--no-fork")  # The fork server needs system calls that a sandboxed kernel may lack.
    options = ["-p", "xdist", "-p", "timeout", f"--numprocesses={workers}", f"--junit-xml={summary}"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [*pytest, *options, f"--basetemp={settings.disk / 'tests'}", *files], env=environment
    )

    [suite] = ElementTree.parse(summary).iter("testsuite")
    total, skipped = int(suite.attrib["tests"]), int(suite.attrib["skipped"])
    failed = int(suite.attrib["failures"]) + int(suite.attrib["errors"])
    settings.record("tests", f"{total - skipped - failed} passed, {failed} failed, {skipped} skipped")
    if done.returncode:
        raise SystemExit(done.returncode)
    if skipped == total and not settings.rehearsal:
        raise SystemExit("every test was skipped")
