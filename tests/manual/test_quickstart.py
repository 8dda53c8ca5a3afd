"""Follows the quickstart step by step."""

import re

import pytest

from support.commands import listed
from support.manual import examples, type_in

pytestmark = pytest.mark.slow


def test_the_quickstart_ends_with_an_exactly_resumed_run(site):
    _install, set_up, train, drill = (example.text for example in examples("sh", "quickstart"))
    [script] = examples("python", "quickstart")
    (site.folder / "train.py").write_text(script.text)
    init, check = set_up.splitlines()

    type_in(site, init)
    policy = site.policy_file.read_text().replace("every: 30m", "every: 100 steps")
    site.policy_file.write_text(re.sub(r"/dev/shm/\S+", str(site.root("host")), policy))
    type_in(site, check)

    first, second, _ = type_in(site, train)
    assert "is new" in first.stderr and "committed step 300" in first.stderr
    assert "restored step 300" in second.stderr and "committed step 100" not in second.stderr
    before = listed(site)
    assert list(before) == [500, 400, 300]

    type_in(site, drill)
    assert listed(site) == before
