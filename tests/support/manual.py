"""The manual's pages and their examples, and a run on which the examples work."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support.forking import run_command

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
_CALL_OF_CODE_OF = re.compile(r'\bcode_of\(\s*"([^"]+)"(?:,\s*"(\w+)")?')
_NEEDS_NO_SHELL = re.compile(r"tierctl [\w ./=:,+-]*( #.*)?")


class Example(NamedTuple):
    page: str
    heading: str
    language: str
    text: str

    def __str__(self):
        return f"{self.page}#{anchor_of(self.heading)}"


def anchor_of(heading):
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def prose_of(page):
    return _BLOCK.sub("", page.read_text())


def headings_in(text):
    return re.findall(r"^#+ (.+)", _BLOCK.sub("", text), re.M)


def examples(language=None, page=None):
    found = [
        Example(path.stem, headings_in(block.string[: block.start()])[-1], *block.groups())
        for path in PAGES
        for block in _BLOCK.finditer(path.read_text())
    ]
    return [e for e in found if language in (None, e.language) and page in (None, e.page)]


def code_of(section, language="python"):
    """Returns the examples of a section, like "page#anchor", for a framework's own test to run.

    Call it with literal arguments. tests/manual then skips them, since .venv may lack their framework.
    """
    text = "".join(example.text for example in examples(language) if str(example) == section)
    assert text, f"{section} has no {language} example"
    return text


def without_framework_examples(found):
    """Returns the examples that no framework's own test gets from `code_of`."""
    tests = [*ROOT.glob("tests/frameworks/*/*.py"), *ROOT.glob("tests/engine/integrations/*.py")]
    sources = "".join(path.read_text() for path in tests)
    taken = {(section, language or "python") for section, language in _CALL_OF_CODE_OF.findall(sources)}
    return [example for example in found if (str(example), example.language) not in taken]


def type_in(site, text, **environment):
    """Runs each line, which must exit with the status that its comment gives, or else with 0.

    Returns each line's result. A plain call of tierctl forks from the server, and other lines go to a shell.
    """
    path = os.pathsep.join([str(site.folder / "bin"), os.path.dirname(sys.executable), os.defpath])
    environment = os.environ | environment | {"PATH": path}
    results = []
    for line in text.splitlines():
        if _NEEDS_NO_SHELL.fullmatch(line):
            done = run_command(shlex.split(line, comments=True)[1:], site.folder, environment)
        else:
            done = subprocess.run(
                ["bash", "-c", line], cwd=site.folder, env=environment, capture_output=True, text=True
            )
        status = re.search(r"# exits (\d+)", line)
        assert done.returncode == (int(status[1]) if status else 0), done
        assert "Traceback" not in done.stderr, done
        results.append(done)
    return results
