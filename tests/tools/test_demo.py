import os

import pytest

pytestmark = pytest.mark.slow


def test_the_demo_resumes_from_memory_and_from_the_archive(site):
    (site.folder / "tmp").mkdir()
    told = site.cli("demo", policy=False, env=os.environ | {"TMPDIR": str(site.folder / "tmp")}).stdout
    assert "restored step 20 from host" in told and "restored step 40 from archive" in told
    assert told.count("losses and weights are bit-equal") == 2 and "is sealed on lustre" in told
    assert not site.processes() and not list(site.folder.glob("tmp/tierctl*"))
