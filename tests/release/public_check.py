"""Fails if a section of public.txt has a line that no longer holds, or lacks something public."""

import os

import pytest
from release import public_list
from release.public_list import LIST

APPEND = "TIERCTL_TEST_APPEND"


def without_new_drivers(listed, found):
    """A new driver need not be listed at once. It becomes a promise when someone appends it."""
    new = tuple(name for name, entry in found.items() if entry.note == "a driver" and name not in listed)
    return {name: entry for name, entry in found.items() if not name.startswith(new)}


def check(section, found):
    text = LIST.read_text()
    listed = public_list.read(text, section)
    if broken := "\n".join(public_list.breaks(listed, found)):
        pytest.fail(f"users rely on [{section}] of {LIST.name}:\n{broken}", pytrace=False)
    if os.environ.get(APPEND):
        LIST.write_text(public_list.written(text, section, found))
    elif added := "\n".join(public_list.additions(listed, without_new_drivers(listed, found))):
        advice = f"if it is to be kept for good, run this test with {APPEND}=1"
        pytest.fail(f"[{section}] of {LIST.name} lacks this; {advice}\n{added}", pytrace=False)
