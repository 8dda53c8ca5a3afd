"""Frozen S3 objects: their thaw, and their minimum storage time."""

import re

import pytest

from support.s3 import read, stream_of
from support.waiting import wait_for
from tierctl.errors import Frozen, Missing, PolicyError
from tierctl.policies.config.load import load_policy
from tierctl.tiers.driver import Thaw
from tierctl.tiers.drivers.s3 import S3Driver, S3Options

HOUR = 3600
CLASS, ARCHIVED = "x-amz-storage-class", "x-amz-archive-status"


class FrozenObject:
    """Answers for one frozen object as S3's manual says; moto thaws at once, and MinIO never freezes."""

    def __init__(self, proxy, headers, refusals=()):
        self.headers, self.refusals, self.requests = dict(headers), list(refusals), []
        proxy.on_request = self.answer

    def answer(self, exchange):
        if exchange.method == "HEAD":
            exchange.answer = (200, self.headers, b"")
        elif exchange.method == "GET":
            exchange.refusal = (403, "InvalidObjectState")
        elif self.refusals:
            exchange.refusal = self.refusals.pop()
        else:
            self.requests.append(dict(re.findall(r"<(Tier|Days)>(\w+)", exchange.body.decode())))
            self.headers["x-amz-restore"] = 'ongoing-request="true"'
            exchange.answer = (202, {}, b"")


@pytest.mark.parametrize(
    ("headers", "tier", "restore_request", "longest"),
    [
        ({CLASS: "GLACIER"}, "expedited", {"Tier": "Expedited", "Days": "2"}, 300),
        ({CLASS: "DEEP_ARCHIVE"}, "bulk", {"Tier": "Bulk", "Days": "2"}, 48 * HOUR),
        ({CLASS: "DEEP_ARCHIVE"}, "expedited", {"Tier": "Standard", "Days": "2"}, 12 * HOUR),
        ({CLASS: "INTELLIGENT_TIERING", ARCHIVED: "ARCHIVE_ACCESS"}, "bulk", {"Tier": "Bulk"}, 12 * HOUR),
        ({CLASS: "Tape"}, "standard", {"Tier": "Standard", "Days": "2"}, 5 * HOUR),
    ],
)
def test_a_thaw_is_started_once_and_then_polled(s3, proxy, headers, tier, restore_request, longest):
    driver, frozen = s3.driver(proxy, thaw_tier=tier, thaw_days=2), FrozenObject(proxy, headers)
    assert driver.thaw("run/file").longest == longest
    proxy.seen.clear()
    assert driver.thaw("run/file").longest == longest
    frozen.headers["x-amz-restore"] = 'ongoing-request="false", expiry-date="Fri, 21 Dec 2040 00:00:00 GMT"'
    assert driver.thaw("run/file") is None
    assert (frozen.requests, [exchange.method for exchange in proxy.seen]) == (
        [restore_request],
        ["HEAD", "HEAD"],
    )


@pytest.mark.parametrize("name", ["STANDARD", "GLACIER_IR", "INTELLIGENT_TIERING"])
def test_a_readable_file_is_left_alone(s3, proxy, name):
    frozen = FrozenObject(proxy, {CLASS: name})
    assert (s3.driver(proxy).thaw("run/file"), frozen.requests) == (None, [])


def test_a_thaw_that_another_has_just_started_is_waited_for(s3, proxy):
    FrozenObject(proxy, {CLASS: "GLACIER"}, [(409, "RestoreAlreadyInProgress")])
    assert s3.driver(proxy).thaw("run/file") == Thaw(3 * HOUR, 5 * HOUR)


def test_with_no_capacity_to_expedite_the_thaw_is_a_standard_one(s3, proxy):
    frozen = FrozenObject(proxy, {CLASS: "GLACIER"}, [(503, "GlacierExpeditedRetrievalNotAvailable")])
    assert s3.driver(proxy, thaw_tier="expedited").thaw("run/file") == Thaw(3 * HOUR, 5 * HOUR)
    assert frozen.requests == [{"Tier": "Standard", "Days": "7"}]


@pytest.mark.moto(reason="MinIO has no class that freezes")
def test_a_frozen_file_can_be_read_after_its_thaw(s3, proxy):
    driver = s3.driver(proxy, storage_class="DEEP_ARCHIVE")
    driver.write("run/file", stream_of(b"data"))
    with pytest.raises(Frozen):
        read(driver, "run/file")
    assert driver.thaw("run/file")
    wait_for(lambda: driver.thaw("run/file") is None, "the thaw")
    assert read(driver, "run/file") == b"data"
    with pytest.raises(Missing):
        driver.thaw("run/absent")


@pytest.mark.parametrize(
    ("name", "days"), [(None, 0), ("standard_ia", 30), ("Glacier", 90), ("DEEP_ARCHIVE", 180), ("Tape", 0)]
)
def test_the_minimum_storage_time_is_that_of_the_class(name, days):
    assert S3Driver("s3://bucket", S3Options(storage_class=name)).minimum_storage == days * 24 * HOUR


def thaw_days(value):
    tier = {"name": "cold", "driver": "s3", "path": "s3://bucket", "thaw_days": value}
    return load_policy({"run": "run", "tiers": [tier]}).tiers[0].driver_options.thaw_days


@pytest.mark.parametrize("value", [3, "3", "3d", "3 days"])
def test_thaw_days_may_have_its_unit(value):
    assert thaw_days(value) == 3


@pytest.mark.parametrize("value", [0, -1, 1.5, "36h", True, None])
def test_other_thaw_days_are_refused_with_an_example(value):
    with pytest.raises(PolicyError, match=r"thaw_days: .* whole number of days.*like 7 or 7d"):
        thaw_days(value)
