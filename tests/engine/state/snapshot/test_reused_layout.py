"""A save reuses the last one's layout only if nothing but values and addresses has changed."""

import pytest
import torch

import tierctl
from tierctl.engine.state.flatten.flat_state import FlatState

CHANGES = {
    "values": lambda t: t + 1,
    "shape": lambda t: t.reshape(3, 2),
    "rank": lambda t: t[None],
    "dtype": lambda t: t.view(torch.int32),
    "strides": lambda t: t.T.contiguous().T,
    "neg bit": torch._neg_view,
    "gradient": lambda t: t.clone().requires_grad_(),
    "parameter": lambda t: torch.nn.Parameter(t, requires_grad=False),
    "sparse": lambda t: t.to_sparse(),
    "quantized": lambda t: torch.quantize_per_tensor(t, 0.1, 0, torch.qint8),
    "nested": lambda t: torch.nested.nested_tensor([t[0], t[1, :1]]),
    "number": lambda t: 5,
}


def new_state():
    return {
        "weights": {f"w{number}": torch.rand(2, 3) for number in range(20)},
        "alone": {"w": torch.rand(2, 3)},
        "moments": {number: {"mean": torch.rand(2, 3), "square": torch.rand(2, 3)} for number in range(20)},
    }


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_changed_state_is_stored_as_by_a_job_that_has_saved_nothing(site):
    def replace(change, where, key):
        return lambda state: where(state).update({key: change(where(state)[key])})

    places = [
        (lambda s: s["weights"], "w7"),
        (lambda s: s["alone"], "w"),
        (lambda s: s["moments"][3], "mean"),
    ]
    edits = [replace(change, *place) for change in CHANGES.values() for place in places]
    edits += [
        lambda state: state["weights"].update(w3=state["weights"]["w4"]),
        lambda state: state["weights"].update(w3=state["weights"].pop("w3")),
        lambda state: state["weights"]["w3"].t_(),
        lambda state: state["alone"].update(other=torch.rand(2, 3)),
        lambda state: state["moments"][4].update(extra=state["moments"][5].pop("mean")),
        lambda state: state.update(moments={key or False: item for key, item in state["moments"].items()}),
    ]
    with tierctl.Checkpointer(site.policy(nvme={})) as ckpt:
        saver = ckpt._runtime.saver

        def stored(state):
            try:
                snapshot = saver._snapshot_of(state, None)
            except tierctl.Unsupported as error:
                return str(error)
            blocks = [bytes(block.data) for block in snapshot.blocks(snapshot.new_buffers())]
            return repr(snapshot.metadata.description), blocks

        for edit in edits:
            stored(state := new_state())
            edit(state)
            reusing = stored(state)
            saver._cache = None
            assert reusing == stored(state)


def test_an_unchanged_dict_is_not_walked_again():
    first = FlatState(new_state())
    second = FlatState(state := new_state(), first.dicts)

    assert len(second.dicts) == 2
    assert all(second.dicts[place] is known for place, known in first.dicts.items())
    assert (second.tree, second.paths) == (first.tree, first.paths)
    assert second.tensors[-1] is state["moments"][19]["square"]
