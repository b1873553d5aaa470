"""What arrays of labels are read as, and equal rows that are no copies."""

import numpy as np
import pandas as pd
import pytest

from fedjax_lib import UsageError, datasets

FLAT = np.random.default_rng(0).normal(size=(4, 5))
PICTURES = np.random.default_rng(0).normal(size=(4, 2, 2))


def masks(*values):
    return np.resize(values, (4, 2, 2))


@pytest.mark.parametrize(
    ("x", "y", "options", "names", "stored", "ignore"),
    [
        (FLAT, np.eye(3)[[2, 0, 1, 2]], {}, "012", [2, 0, 1, 2], None),
        (FLAT, np.eye(2, dtype=bool)[[1, 0, 1, 1]], {"kind": "multilabel"}, "01", np.eye(2)[[1, 0, 1, 1]], None),
        (FLAT, np.resize([1, -1, 0], (4, 2)), {"ignore": -1}, "01", np.resize([1, -1, 0], (4, 2)), -1),
        (FLAT, np.array([3, 9, -1, 3]), {"ignore": -1}, "39", [0, 1, -1, 0], -1),
        (PICTURES, masks(0, 255), {}, ["0", "255"], masks(0, 1), None),
        (PICTURES, masks(0, 1, 255), {}, "01", masks(0, 1, 255), 255),
        (PICTURES, masks(0, 1, 2), {"ignore": 0}, "012", masks(0, 1, 2), 0),
        (PICTURES, masks(0, 1, 2)[..., None], {}, "012", masks(0, 1, 2), None),
        (PICTURES, np.eye(3)[masks(0, 1, 2)], {}, "012", masks(0, 1, 2), None),
    ],
)
def test_labels_with_further_axes(x, y, options, names, stored, ignore):
    source = datasets.from_arrays(x, y, **options)
    assert (source.class_names, source.ignore) == (tuple(names), ignore)
    np.testing.assert_array_equal(source.train["y"], stored)
    assert datasets.describe(datasets.federate(source, datasets.iid(2))).counts.shape == (2, len(names))


def test_several_amounts_stay_amounts():
    assert datasets.from_arrays(FLAT, np.arange(8).reshape(4, 2)).classes is None


def test_ids_and_a_dict_of_inputs_reach_the_model_as_they_are():
    ids = np.arange(8).reshape(4, 2)
    assert datasets.from_arrays(ids, [0, 1, 0, 1]).train["x"].dtype == np.int32
    source = datasets.from_arrays({"ids": ids, "readings": FLAT}, [0, 1, 0, 1])
    inputs = datasets.federate(source, datasets.iid(2)).sample()["x"]
    assert {name: x.dtype.name for name, x in inputs.items()} == {"ids": "int32", "readings": "float32"}


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (FLAT, np.resize([1, -1, 0], (4, 2)), {}, "set ignore=-1"),
        (FLAT, np.ones((4, 2)), {"kind": "classification"}, "not one-hot"),
        (np.arange(8).reshape(4, 2), [0, 1, 0, 1], {"vocabulary": 5}, "from 0 to 4"),
        (np.arange(8).reshape(4, 2), np.arange(8).reshape(4, 2), {"kind": "next_token"}, "targets are the inputs"),
        (FLAT, [0, 1, 0, 1], {"example_weight": [1, 1, -1, 1]}, "none negative"),
        ({"a": FLAT, "b": FLAT[:3]}, [0, 1, 0, 1], {}, "one row an example"),
    ],
)
def test_what_is_unclear_is_refused(x, y, options, message):
    with pytest.raises(UsageError, match=message):
        datasets.from_arrays(x, y, **options)


def answers(rng, rows, columns, chance=0.5):
    return pd.DataFrame(rng.random((rows, columns)) < chance, columns=[*map("q{}".format, range(columns - 1)), "label"])


@pytest.mark.parametrize(
    ("rows", "columns", "chance"), [(40, 11, 0.5), (300, 6, 0.5), (300, 14, 0.03), (1000, 16, 0.1)]
)
def test_rows_that_are_equal_by_chance_are_kept(rows, columns, chance):
    """The test set may be of healthier people, whose rows are more often alike."""
    for seed in range(8):
        rng = np.random.default_rng(seed)
        train = answers(rng, rows, columns, max(chance, 0.25))
        assert datasets.from_frame(train, test=answers(rng, rows // 2, columns, chance)).size == rows


def test_small_sheets_of_few_values_are_no_copies(tmp_path):
    rng = np.random.default_rng(0)
    with pd.ExcelWriter(path := tmp_path / "wards.xlsx") as workbook:
        for ward in range(25):
            answers(rng, 12, 8).to_excel(workbook, sheet_name=f"ward {ward}", index=False)
    assert datasets.from_path(path).size == 300
