"""The manual's lines for TensorBoard and Weights & Biases, on two ranks, read back from their files."""

import json
import struct

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from support.manual import code_of
from support.ranks import node_policy, results_of

BLOCK_SIZE, HEADER, LAST_FRAGMENTS = 32768, struct.Struct("<IHB"), (1, 4)

# Copies to lustre hang until the last step, so their events come after the loop has logged later steps.
PROGRAM = """
    from support.faulty import Fault

    os.chdir(os.path.dirname(policy))
    state = {"weights": torch.ones(4), "step": 0}
    hang = Fault("faults/lustre", "hang", "write", "*.safetensors")

    def train_step():
        state["step"] += 1
        if state["step"] == steps:
            hang.clear()
        return 1 / state["step"]

    def train(ckpt):
        for step in range(1, steps + 1):
            train_step()
            if ckpt.due(step):
                ckpt.save(step, state)

    exec(code)
"""


@pytest.fixture(autouse=True)
def _tiers(site):
    """The second node's memory refuses step 2, which then goes to nvme."""
    node_policy(site, {"every": "2 steps"}, host={"faulty": True}, nvme={}, lustre={"faulty": True})
    site.fault("host", "Full", "write", "*/step-00000002-*/*", node="b")


def journal_of(site):
    """Returns the (step, seconds) of each save and copy by the name of their series, and the errors."""
    site.wait_for_processes()
    events, series = site.json("log"), {}
    for event in events:
        if event["action"] in ("save", "copy") and not event["error"]:
            series.setdefault(f"checkpoint/{event['tier']}/seconds", {})[event["step"]] = event["seconds"]
    return series, [f"{event['node']}: {event['error']}" for event in events if event["error"]]


def records_in(path):
    """Yields the records of a .wandb file, which is a LevelDB log after a header of 7 bytes."""
    data, offset, record = path.read_bytes(), 7, b""
    while offset + HEADER.size <= len(data):
        if (left := BLOCK_SIZE - offset % BLOCK_SIZE) < HEADER.size:
            offset += left
            continue
        _, size, kind = HEADER.unpack_from(data, offset)
        offset += HEADER.size + size
        record += data[offset - size : offset]
        if kind in LAST_FRAGMENTS:
            yield Record.FromString(record)
            record = b""


def test_tensorboard_gets_each_save_copy_and_failure_once(site):
    results_of(site, "ab", PROGRAM, code=code_of("events#tensorboard"), steps=6)
    series, [error] = journal_of(site)
    [file] = (site.folder / "logs").iterdir()
    board = EventAccumulator(str(file)).Reload()
    assert sorted(board.Tags()["scalars"]) == sorted(series)
    for name, seconds in series.items():
        assert sorted(scalar.step for scalar in board.Scalars(name)) == sorted(seconds)
        assert {scalar.step: scalar.value for scalar in board.Scalars(name)} == pytest.approx(seconds)
    assert sorted(series["checkpoint/lustre/seconds"]) == [2, 4, 6]
    [text] = board.Tensors("checkpoint/error/text_summary")
    assert (text.step, text.tensor_proto.string_val[0].decode().strip()) == (2, error)
    assert "injected Full" in error


def test_wandb_gets_late_events_and_a_requeued_job_continues_its_run(site):
    for steps in (6, 8):
        results_of(site, "ab", PROGRAM, code=code_of("events#weights--biases"), steps=steps)
        series, errors = journal_of(site)
    files = sorted(site.folder.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{site.json('show')['tags']['wandb']}.wandb"] * 2
    records = [record for file in files for record in records_in(file)]
    rows = [
        {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]

    def logged(name):
        return [(row.get("step"), row[name]) for row in rows if name in row]

    assert logged("loss") == [(step, 1 / step) for step in range(1, 9)]
    assert sorted(series["checkpoint/lustre/seconds"]) == [2, 4, 6, 8]
    for name, seconds in series.items():
        assert sorted(logged(name)) == sorted(seconds.items())
    assert [text for _, text in logged("checkpoint/error")] == errors and "injected Full" in errors[0]
    steps = [row["step"] for row in rows if "step" in row]
    assert steps != sorted(steps)
    assert ("*", "step") in {(record.metric.glob_name, record.metric.step_metric) for record in records}
