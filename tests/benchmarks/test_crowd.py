"""What a node exchanges with the store, as the benchmark of large jobs counts it."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PROGRAM = """
import json, pathlib, sys
from benchmarks.crowd.job import Job
from benchmarks.crowd.trial import measure

print(json.dumps(measure(Job(int(sys.argv[1]), tensors=10), pathlib.Path(sys.argv[2]), lists=False)))
"""


@pytest.mark.slow
def test_a_nodes_traffic_with_the_store_does_not_grow_with_the_job(tmp_path):
    def figures(ranks):
        command = [sys.executable, "-c", PROGRAM, str(ranks), tmp_path / str(ranks)]
        return json.loads(subprocess.check_output(command, cwd=ROOT, timeout=300))

    with ThreadPoolExecutor() as pool:
        small, large = pool.map(figures, (512, 2048))
    for phase in ("commit", "restore at the same layout", "restore at another layout"):
        requests = f"{phase}: those of a node, without empty polls and heartbeats"
        traffic = f"{phase}: kB between a node and the store"
        assert 0 < large[requests] <= small[requests]
        assert 0 < large[traffic] <= 1.1 * small[traffic]
