"""Sizes, rates, durations and counts, as people write and read them."""

from datetime import timedelta

import pytest

from tierctl.policies.config import units
from tierctl.policies.config.units import Interval


@pytest.mark.parametrize(
    ("parse", "written", "meant"),
    [
        (units.parse_size, "80GB", 80 * 10**9),
        (units.parse_size, "80 GB", 80 * 10**9),
        (units.parse_size, "80g", 80 * 10**9),
        (units.parse_size, "1.5TiB", 3 * 2**39),
        (units.parse_size, "512Mi", 2**29),
        (units.parse_size, "1.1 kB", 1100),
        (units.parse_size, "1_000 bytes", 1000),
        (units.parse_size, 4096, 4096),
        (units.parse_rate, "2GB/s", 2 * 10**9),
        (units.parse_rate, "100 MiB/s", 100 * 2**20),
        (units.parse_rate, "2 GB / s", 2 * 10**9),
        (units.parse_rate, "2GBps", 2 * 10**9),
        (units.parse_number, "-1_000", -1000),
        (units.parse_number, " 2e-4", 0.0002),
        (units.parse_number, "10B", 10**10),
        (units.parse_pause, "0 ms", 0),
        (units.parse_pause, "0.5s", 0.5),
        (units.parse_duration, "1H30M", 5400),
        (units.parse_count, "10_000", 10_000),
        (units.parse_count, "1e9", 10**9),
        (units.parse_count, "2.5B", 2_500_000_000),
        (units.parse_duration, "30m", 1800),
        (units.parse_duration, "1h30m", 5400),
        (units.parse_duration, "1 hour 30 minutes", 5400),
        (units.parse_duration, "1.5H", 5400),
        (units.parse_duration, "2w", 14 * 86400),
        (units.parse_duration, "250ms", 0.25),
        (units.parse_duration, 90, 90),
        (units.parse_duration, timedelta(days=2), 172800),
        (units.parse_interval, "500 steps", Interval(steps=500)),
        (units.parse_interval, "1 step", Interval(steps=1)),
        (units.parse_interval, "2k steps", Interval(steps=2000)),
        (units.parse_interval, "1h30m", Interval(seconds=5400)),
    ],
)
def test_a_quantity_means_what_it_says(parse, written, meant):
    assert parse(written) == meant


@pytest.mark.parametrize(
    ("parse", "written", "advice"),
    [
        (units.parse_size, "1,5GB", "like 80GB"),
        (units.parse_size, "-1GB", "like 80GB"),
        (units.parse_size, "50%", "like 80GB"),
        (units.parse_size, True, "like 80GB"),
        (units.parse_size, "0GB", "less than one byte"),
        (units.parse_rate, "10Gb/s", "in bytes"),
        (units.parse_rate, "10Gbps", "in bytes"),
        (units.parse_rate, "10gbps", "in bytes"),
        (units.parse_number, "5m", "not a number"),
        (units.parse_count, "10,000", "leave out the commas"),
        (units.parse_duration, "6M2d", "minutes or months"),
        (units.parse_interval, "30M", "minutes or months"),
        (units.parse_count, "0", "at least 1"),
        (units.parse_count, "2.5", "whole number"),
        (units.parse_duration, "30", "with a unit"),
        (units.parse_duration, "1h30", "with a unit"),
        (units.parse_duration, "1:30", "with a unit"),
        (units.parse_duration, "3 months", "with a unit"),
        (units.parse_duration, "6M", "minutes or months"),
        (units.parse_duration, "0s", "longer than zero"),
        (units.parse_duration, float("nan"), "longer than zero"),
        (units.parse_interval, 500, '"500 steps"'),
        (units.parse_interval, "hourly", "like 30m"),
    ],
)
def test_a_doubtful_quantity_is_refused_with_advice(parse, written, advice):
    with pytest.raises(ValueError, match=advice):
        parse(written)


@pytest.mark.parametrize("seconds", [1e-5, 0.25, 59, 90, 5400, 86400, 86400.5])
def test_a_spelled_duration_reads_back_the_same(seconds):
    assert units.parse_duration(units.spell_duration(seconds)) == seconds


def test_sizes_are_shown_with_three_digits():
    sizes = [0, 999, 1000, 999_400, 999_600, 1.49e9, 7e12]
    shown = ["0 B", "999 B", "1 kB", "999 kB", "1 MB", "1.49 GB", "7 TB"]
    assert [units.format_size(size) for size in sizes] == shown


def test_durations_are_shown_in_a_fitting_unit():
    shown = ["0.25 s", "45 s", "10 min", "1.5 h", "3 d"]
    assert [units.format_duration(seconds) for seconds in (0.25, 45, 600, 5400, 259200)] == shown
