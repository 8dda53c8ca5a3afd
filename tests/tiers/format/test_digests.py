"""The digests of a manifest's parts."""

import pytest

from tierctl.tiers.format.digests import Digest, Digests


def test_digests_survive_packing_and_act_like_a_tuple():
    digests = Digests.unpacked(Digests.of([[5, 2**32 - 1], [0, 7], [9, 0]]).packed())
    assert digests == (Digest(5, 2**32 - 1), Digest(0, 7), Digest(9, 0))
    assert (digests[-2].crc32c, digests[:1], len(digests)) == (7, ((5, 2**32 - 1),), 3)


@pytest.mark.parametrize("pairs", [3, [3], [[1], [2, 3, 4]], [[-1, 0]], [[2**31, 0]], [[1, 2**32]], ["ab"]])
def test_malformed_digests_are_refused(pairs):
    with pytest.raises(ValueError, match=r"list|size"):
        Digests.of(pairs)
