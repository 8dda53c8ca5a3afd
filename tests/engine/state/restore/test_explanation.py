"""A Mismatch lists every difference, and the arguments in its message work when they are pasted."""

import pickle
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tierctl
from support.changed_models import by_name, expected_after, fresh, layers, moved, state_of, trained
from support.shelf import shelf_fixture
from support.training import assert_same, frozen

shelf = shelf_fixture()


def mismatch_of(shelf, state, **options):
    before = frozen(state)
    with pytest.raises(tierctl.Mismatch) as raised:
        shelf.restore(state, **options)
    assert_same(frozen(state), before)
    return raised.value


def pasted(error):
    """Returns each set of arguments that the message offers."""
    offers = re.findall(r"pass ((?:rename|resize|strict|skip|\*\*)[^;]*)", str(error))
    return [eval(f"dict({offer})", {"error": error}) for offer in offers]


def test_all_differences_are_listed_at_once(shelf):
    saved = trained(embed=6, a=4, fc=3, gone=7)
    shelf.save(saved | {"scale": torch.ones(2), "critic": layers(0, x=2), "lr": 0.1})
    state = fresh(embed=9, a=4, head=3, new=8)
    before = by_name(state)
    state |= {"scale": torch.zeros(2).half(), "judge": layers(1, x=2), "epoch": 0}
    error = mismatch_of(shelf, state)
    assert error.missing == [
        "epoch",
        "judge",
        *(f"model.{a}.{b}" for a in ("head", "new") for b in ("bias", "weight")),
    ]
    assert error.unexpected == [f"model.{a}.{b}" for a in ("fc", "gone") for b in ("bias", "weight")]
    assert list(error.mismatched) == ["model.embed.weight", "scale"]
    assert all(path in str(error) for path in [*error.missing, *error.unexpected, *error.mismatched])
    assert pasted(error)[0] == error.suggestion == pickle.loads(pickle.dumps(error)).suggestion
    assert error.suggestion == {
        "rename": {"critic": "judge", "model.fc": "model.head"},
        "resize": ["model.embed.weight"],
        "strict": False,
        "skip": ["scale"],
    }
    shelf.restore(state, **pasted(error)[0])
    assert_same(by_name(state), expected_after(moved(by_name(saved), fc="head"), before))


def test_a_suggestion_includes_the_arguments_that_were_given(shelf):
    shelf.save(trained(embed=6, fc=3, a=4) | {"x": 1})
    live = fresh(embed=9, head=3, a=5)
    state = {"net": live["model"], "optim": live["optim"], "x": 0, "y": torch.ones(1)}
    options = {"rename": {"model": "net"}, "resize": ["net.embed"], "skip": ["x"]}
    error = mismatch_of(shelf, state, **options)
    assert error.suggestion["rename"] == {"model": "net", "model.fc": "net.head"}
    for offer in [error.suggestion, *(options | each for each in pasted(error))]:
        assert shelf.restore(state, **offer)["x"] == 0


def test_thousands_of_differences_give_a_short_message_and_complete_attributes(shelf):
    def make(name, size):
        inner = nn.ParameterDict({f"p{n}": torch.randn(2) for n in range(1000)})
        sized = nn.ParameterDict({f"p{n}": torch.randn(size) for n in range(1000)})
        return {"model": nn.ModuleDict({name: inner, "sized": sized})}

    shelf.save(saved := make("layers", 3))
    error = mismatch_of(shelf, state := make("blocks", 4))
    assert len(str(error)) < 5000
    assert len(error.missing) == len(error.unexpected) == len(error.mismatched) == 1000
    assert error.suggestion["rename"] == {"model.layers": "model.blocks"}
    shelf.restore(state, **pasted(error)[0])
    assert_same(state["model"]["blocks"].state_dict(), saved["model"]["layers"].state_dict())


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("place", "rename"),
    [
        (lambda model: {"model": nn.ModuleDict({"body": model})}, {"model": "model.body"}),
        (lambda model: {"net": model}, {"model": "net"}),
    ],
)
def test_a_whole_model_is_found_under_its_new_name(shelf, place, rename, strict):
    shelf.save(saved := trained(a=4, b=4))
    state = place((live := fresh(a=4, b=4))["model"]) | {"optim": live["optim"]}
    assert pasted(mismatch_of(shelf, state, strict=strict))[0] == {"rename": rename}
    shelf.restore(state, rename=rename, strict=strict)
    assert_same(by_name(live), by_name(saved))


def test_a_head_that_is_untied_and_grows_needs_both_arguments(shelf):
    shelf.save(trained(state_of(layers(0, tied=True, embed=6, head=6))))
    error = mismatch_of(shelf, state := fresh(embed=9, head=9))
    assert error.missing == ["optim.state.model.head.weight"] and "it has gained" in str(error)
    assert pasted(error)[0] == error.suggestion
    assert list(by_name(shelf.restore(state, **error.suggestion))["head.weight"]) == ["value"]


MODELS = st.dictionaries(st.sampled_from(["embed", "a", "b", "c"]), st.integers(2, 4), min_size=1)


@pytest.mark.long
@pytest.mark.slow
@settings(max_examples=30, deadline=None)
@given(MODELS, MODELS, st.sampled_from(["model", "net"]), st.booleans(), st.booleans())
def test_every_offer_works_for_any_two_models(shelf, old, new, key, strict, is_double):
    def make():
        model = layers(1, **new)
        if is_double:
            next(iter(model.values())).double()
        return {key: model, "optim": state_of(model)["optim"]}

    shelf.save(trained(**old))
    try:
        shelf.restore(make(), strict=strict)
    except tierctl.Mismatch as error:
        assert pasted(error)
        for offer in [error.suggestion, *pasted(error)]:
            shelf.restore(make(), **{"strict": strict} | offer)
