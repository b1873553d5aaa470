import jax
import numpy as np
import pytest

import fedjax_lib as fj
from fedjax_lib import datasets


def client(size, features=2):
    return {"x": np.full((size, features), size, np.uint8), "y": np.arange(size)}


def test_storage_is_flat_and_keeps_its_dtype_whatever_empty_clients_hold():
    data = datasets.from_clients(
        [client(3), {"x": np.array([]), "y": []}, client(100)], test=[client(0), client(2), client(1)]
    )
    assert (data.train.examples["x"].shape, data.train.examples["x"].dtype) == ((103, 2), np.uint8)
    assert (list(data.train.sizes), list(data.test.sizes), data.num_clients) == ([3, 0, 100], [0, 2, 1], 3)
    assert list(data.test.client(1)["y"]) == [0, 1]


@pytest.mark.parametrize(
    ("clients", "options", "message"),
    [
        ([], {}, "one dict of arrays a client"),
        (client(2), {}, "one dict of arrays a client"),
        ([client(0)], {}, "No client has a training example"),
        ([(np.ones(2), np.ones(2))], {}, r"clients\[0\] must be a dict"),
        ([client(2), {"x": np.ones((2, 2)), "y": np.ones(3)}], {}, r"clients\[1\] must have one row an example"),
        ([client(2), client(2, features=3)], {}, r"clients\[1\] has examples of"),
        ([{"y": np.array(["a"])}], {}, "Encode them as numbers"),
        ([{"mask": np.ones(2)}], {}, "reserved"),
        ([client(2)], {"test": [client(1), client(1)]}, "test lists 2 clients and training 1"),
        ([client(2)], {"validation": client(1, features=5)}, "validation has examples of"),
    ],
)
def test_mistakes_are_named(clients, options, message):
    with pytest.raises(fj.UsageError, match=message):
        datasets.from_clients(clients, **options)


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1, np.uint64(2**32), -1e39])
def test_values_that_32_bits_cannot_hold_are_refused(value):
    fine, large = {"x": np.zeros(1, type(value))}, {"x": np.array([value])}
    for build in (
        lambda: datasets.from_clients([fine, large]),
        lambda: datasets.from_clients([fine], test=large),
        lambda: datasets.from_flat(large, [1]),
        lambda: jax.eval_shape(lambda traced: datasets.from_clients([traced, large]), fine),
    ):
        with pytest.raises(fj.UsageError, match=r"'x' holds .*, which does not fit"):
            build()
    with jax.enable_x64():
        assert datasets.from_clients([large]).sample()["x"] == value


def test_the_largest_values_that_fit_are_kept():
    examples = {"a": np.array([2**31 - 1]), "b": np.array([2**32 - 1], np.uint64), "c": np.array([np.inf])}
    assert all(datasets.from_clients([examples]).sample()[name].item() == x.item() for name, x in examples.items())
