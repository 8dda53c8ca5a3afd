"""Tables of regions: their replicas, and their packed form."""

import json
from array import array

from tierctl.engine.state.restore import region_tables
from tierctl.engine.state.shards.boxes import Box


def key(*shape):
    return json.dumps([shape, "scope", ["S0"]])


def table(boxes):
    return sum((region_tables.table_of(part, [box]) for part, box in enumerate(boxes)), array("q"))


def test_each_region_keeps_its_first_part():
    upper, lower, empty = Box((0, 0), (2, 3)), Box((2, 0), (2, 3)), Box((4, 0), (0, 3))
    kept = region_tables.without_replicas(key(4, 3), table([empty, lower, lower, upper, lower, upper]))
    assert region_tables.rows_of(key(4, 3), kept).tolist() == [[1, 2, 0, 2, 3], [3, 0, 0, 2, 3]]
    assert list(region_tables.without_replicas(key(), table([Box((), ())] * 3))) == [0]
    assert not region_tables.without_replicas(key(4, 3), table([empty]))


def test_an_even_sharding_packs_into_less_than_a_byte_for_each_rank():
    sharding, rows = key(50_000, 7), table(Box((5 * rank, 0), (5, 7)) for rank in range(10_000))
    assert len(text := region_tables.packed(sharding, rows)) < 10_000
    assert region_tables.unpacked(sharding, text) == rows
    assert not region_tables.unpacked(sharding, region_tables.packed(sharding, array("q")))
