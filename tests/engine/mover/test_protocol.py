"""The messages between a trainer and its mover."""

import os

import pytest
from pydantic import ValidationError

from tierctl.engine.mover.protocol import MoverRequest, MoverSetup, MoverStatus, PendingCopy, decode, encode
from tierctl.engine.storage.journal import Event
from tierctl.tiers.layout import Generation, Position

GENERATION = Generation(3, "0123abcd")
NOT_UNICODE = os.fsdecode(b"cannot read \xff\n")


@pytest.mark.parametrize(
    "message",
    [
        MoverRequest(
            generation=GENERATION, whole={"nvme": Position(GENERATION, 7)}, events=[Event(action="save")]
        ),
        MoverStatus(
            pending=[PendingCopy("id", "nvme", NOT_UNICODE)],
            damaged={"id": NOT_UNICODE},
            failures=[NOT_UNICODE],
            listing_error=NOT_UNICODE,
            logs=[(10, NOT_UNICODE)],
            events=[Event(action="copy", error=NOT_UNICODE)],
        ),
    ],
    ids=["request", "status"],
)
def test_a_message_arrives_unchanged_as_one_line(message):
    line = encode(message)
    assert line.count(b"\n") == 1 and decode(type(message), line) == message


def test_an_invalid_message_is_refused_without_showing_the_secret():
    with pytest.raises(ValidationError, match="evcit"):
        MoverRequest(evcit="id")
    with pytest.raises(ValidationError, match="listener") as caught:
        decode(MoverSetup, b'{"listener": "hunter2"}')
    assert "hunter2" not in str(caught.value)
