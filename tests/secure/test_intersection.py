import numpy as np
import pytest

import fedjax_lib as fj
from fedjax_lib import secure
from fedjax_lib.secure import edwards
from fedjax_lib.secure.intersection import BlindingParty


@pytest.mark.parametrize(
    "parties",
    [
        ([], []),
        ([], [1]),
        ([1], []),
        ([1, 2], [3, 4]),
        ([1, 2, 3], [3, 2, 1]),
        (np.arange(0, 90, 2), np.arange(90, 0, -3), np.arange(0, 90, 5)),
    ],
)
def test_the_rows_are_those_of_the_plain_intersection(parties):
    ids, rows, _ = secure.intersect(*parties)
    assert list(ids) == sorted(map(str, set.intersection(*map(set, parties))))
    for party, own in zip(parties, rows, strict=True):
        assert [str(party[row]) for row in own] == list(ids)


def test_ids_are_normalised_and_the_first_of_a_repeated_one_counts():
    ids, rows, _ = secure.intersect(["007", 7, " Zo\u00eb", 7, "NA"], ["NA", "Zoe\u0308", "7"])
    assert (ids, [each.tolist() for each in rows]) == (("7", "NA", "Zo\u00eb"), [[1, 4, 2], [2, 0, 1]])
    for bad in (None, float("nan"), 7.0, " "):
        with pytest.raises(fj.UsageError, match="in row 1"):
            secure.intersect([1, bad], [1])


def test_two_runs_share_no_blinded_point_and_no_order():
    first, second = (BlindingParty(map(str, range(30))) for _ in range(2))
    assert len({*edwards.points_in(first.blinded_ids() + second.blinded_ids())}) == 60
    assert first.ids != second.ids


def test_the_traffic_is_a_point_for_each_id_and_a_place_for_each_match():
    assert secure.intersect(range(5), range(3, 10)).costs.sent == {"active": 5 * 32 + 2 * 4, "passive": (5 + 7) * 32}
