"""What the pages name exists: other pages, files, commands, flags and policy keys."""

import re
import textwrap

import pytest
import yaml

from support.manual import PAGES, ROOT, anchor_of, examples, headings_in, prose_of
from tierctl.policies.config.load import load_policy
from tierctl.policies.config.schema import Policy
from tierctl.tools.cli import build

each_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name
)
COMMANDS = build().commands


def flags_of(command):
    return {flag for option in command.params for flag in (*option.opts, *option.secondary_opts)}


@each_page
def test_each_link_and_each_named_file_leads_somewhere(page):
    prose = prose_of(page)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in map(anchor_of, headings_in(linked.read_text())), f"{target}#{anchor}"
    folders = "benchmarks|configs|engine|examples|policies|tests|tiers|tools"
    paths = re.findall(rf"(?<!This is )`((?:{folders})/[\w./-]*)`", prose)  # Those are examples of new files.
    assert [path for path in paths if not (ROOT / path).exists()] == []


@each_page
def test_each_command_that_a_page_mentions_has_those_flags(page):
    for name, rest in re.findall(r"`tierctl (?:-c \S+ )?([a-z]+)([^`]*)`", prose_of(page)):
        assert set(re.findall(r" (--[a-z-]+)", rest)) <= flags_of(COMMANDS[name]), name + rest


def test_the_readme_leads_to_every_page_and_every_command_is_described():
    readme, commands = (prose_of(ROOT / name) for name in ("README.md", "docs/commands.md"))
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in COMMANDS if not re.search(f"`{name}[` ]", commands)] == []


def test_every_example_is_in_a_language_that_a_test_runs_or_is_no_code():
    assert [str(e) for e in examples() if e.language not in ("sh", "python", "yaml", "toml", "text")] == []


def test_the_entry_point_is_that_of_the_example_plug_in():
    [example] = examples("toml")
    assert example.text in (ROOT / "examples/plugin/pyproject.toml").read_text()


@pytest.mark.parametrize("example", examples("yaml"), ids=str)
def test_each_policy_and_each_piece_of_one_loads(example, tmp_path, monkeypatch):
    if "driver: sqlite" in example.text:
        monkeypatch.syspath_prepend(ROOT / "examples/plugin")
        monkeypatch.syspath_prepend(tmp_path)
        (found := tmp_path / "plugin-0.dist-info").mkdir()
        (found / "METADATA").write_text("Name: plugin\nVersion: 0\n")
        (found / "entry_points.txt").write_text("[tierctl.drivers]\nsqlite = tierctl_sqlite:SqliteDriver\n")
    piece, first = (
        yaml.safe_load(textwrap.dedent(example.text)),
        {"name": "a", "driver": "local", "path": "a"},
    )
    if isinstance(piece, list):
        piece = {"tiers": [first, *piece]}
    elif "tiers" not in piece and not piece.keys() <= Policy.model_fields.keys():
        piece = {"tiers": [first | piece]}
    policy = {"run": "run", "tiers": [first]} | piece
    assert len(load_policy(policy).tiers) == len(policy["tiers"])
