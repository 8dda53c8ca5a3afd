"""public.txt against the product: nothing listed may break, and nothing public may be left out."""

import pytest
from release import public_code, public_list, public_output
from release.public_check import check
from release.public_list import Entry

from support.drives import Drives
from tierctl.tools.metrics import HELP


@pytest.mark.parametrize(
    ("section", "find"),
    [
        ("python", public_code.python_names),
        ("plug-ins", public_code.plug_in_names),
        pytest.param("integrations", public_code.integration_names, marks=pytest.mark.slow),
        ("policy", public_code.policy_keys),
        ("commands", public_code.commands),
        ("environment", public_code.variables),
    ],
)
def test_the_code_has_what_is_listed(section, find):
    check(section, find())


def test_the_exit_statuses_are_as_listed(site):
    check("exit statuses", public_output.exit_statuses(site))


@pytest.mark.slow
def test_the_metrics_and_the_json_are_as_listed(site, monkeypatch):
    public_output.eventful_run(site, Drives(site.folder, monkeypatch))
    metrics, keys = public_output.metrics(site), public_output.json_keys(site)
    assert {*metrics} == {f"tierctl_{name}" for name in HELP}, "the run must give every metric"
    assert {name.split()[0] for name in keys} == public_code.commands_with_json(), "each must be asked"
    check("metrics", metrics)
    check("json", keys)


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ("(a, b=1)", "(a, b=1, c=2, *, d=3)", False),
        ("(a, *, b)", "(a, b=1)", False),
        ("(a, b=1)", "(a, b=2)", True),
        ("(a, b=1)", "(a, b)", True),
        ("(a, b=1)", "(a, c=2, b=1)", True),
        ("(a, b=1)", "(a, *, b=1)", True),
        ("(a)", "(a, /)", True),
        ("(a)", "(b)", True),
        ("(a)", "(a, *, b)", True),
        ("(a, *rest)", "(a, b=1, *rest)", True),
        ("(a, **rest)", "(a)", True),
        ("(a); plug-ins override it", "(a, b=1); plug-ins override it", True),
        ("required", "default 1", False),
        ("takes a value", "takes a value; required", True),
        ("takes a value", "flag", True),
        ("id; step", "id; step; time", False),
        ("id; step", "id; steps", True),
    ],
)
def test_a_change_is_a_break_or_else_an_addition(old, new, is_break):
    listed, found = (public_list.read(f"\n[s]\nname: {traits}\n", "s") for traits in (old, new))
    assert any(public_list.breaks(listed, found)) == is_break
    assert is_break or public_list.additions(listed, found) == [f"name: {new}"]


def test_a_new_name_may_make_demands_only_of_new_users():
    listed, demand = {"ls": Entry()}, ["required"]
    assert any(public_list.breaks(listed, {}))
    assert any(public_list.breaks(listed, listed | {"ls --to": Entry(demand, owner="ls")}))
    assert not any(public_list.breaks(listed, listed | {"cp": Entry(), "cp --to": Entry(demand, owner="cp")}))
