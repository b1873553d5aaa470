import numpy as np
import pytest

import fedjax_lib as fj
from fedjax_lib.experiment.studies.spaces import parse_axes, points


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.1,0.3", [0.1, 0.3]),
        ("fedavg, scaffold", ["fedavg", "scaffold"]),
        ("10,full", [10, "full"]),
        ("[64],[64,64]", [[64], [64, 64]]),
        ("true,False", [True, False]),
        ("5", [5]),
        ("log:0.001:1:4", [0.001, 0.01, 0.1, 1]),
        ("log:8:128:5", [8, 16, 32, 64, 128]),
        ("linear:0:1:3", [0, 0.5, 1]),
        ("whole:1:3:3", [1, 2, 3]),
    ],
)
def test_values_and_ranges(text, values):
    (found,) = parse_axes([f"key={text}"]).values()
    assert [(value, type(value)) for value in found] == [(value, type(value)) for value in values]


def test_a_grid_is_every_combination_and_python_values_serve():
    axes = parse_axes({"algorithm": {"mu": np.array([0.5, 1.0])}, "rounds": range(1, 3)})
    assert [tuple(point.values()) for point in points(axes, None, 0)] == [(0.5, 1), (0.5, 2), (1.0, 1), (1.0, 2)]
    assert points(axes, 9, 0) == points(axes, None, 0)
    assert len({str(point) for point in points(axes, 3, 0)}) == 3


def test_a_grid_too_large_to_number_can_still_be_sampled():
    drawn = points(parse_axes({f"key{index}": "whole:1:1000:1000" for index in range(8)}), 5, 0)
    assert len({str(point) for point in drawn}) == 5


def test_a_random_search_covers_each_axis_and_shares_its_draws_between_methods():
    rates = {"rate": "log:0.0001:1"}
    drawn = points(parse_axes(rates | {"size": "whole:1:4", "name": ["a", "b"]}), 4, seed=0)
    assert sorted(np.floor(np.log10([point["rate"] for point in drawn]))) == [-4, -3, -2, -1]
    assert sorted(point["size"] for point in drawn) == [1, 2, 3, 4]
    assert sorted(point["name"] for point in drawn) == ["a", "a", "b", "b"]
    assert points(parse_axes(rates), 4, seed=0) == [{"rate": point["rate"]} for point in drawn]
    assert points(parse_axes(rates), 4, seed=1) != points(parse_axes(rates), 4, seed=0)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["a"], "KEY=VALUES"),
        (["a=log:0:1:3"], "positive numbers"),
        (["a=linear:2:1:3"], "must rise"),
        (["a=whole:1:2.5:3"], "whole numbers"),
        (["a=log:1"], "must have values"),
        (["a=log:1:2:1"], "number of values"),
        (["a=log:1:2"], "--samples"),
        ({"a": range(10**30)}, "over 10,000 values"),
        (["a=1", "a=2"], "twice"),
        (["seed=0,1"], "--seeds"),
        (["a=linear:0:1:1000", "b=linear:0:1:1000"], "1,000,000 settings"),
    ],
)
def test_mistakes(vary, message):
    with pytest.raises(fj.UsageError, match=message):
        points(parse_axes(vary), None, 0)
