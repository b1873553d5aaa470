"""What arrays of labels are read as, and equal rows that are no copies."""

import jax
import numpy as np
import pandas as pd
import pytest

from fedjax_lib import UsageError, augment, datasets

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
        (PICTURES, masks(0, 7, 15, 255), {}, ["0", "7", "15"], masks(0, 1, 2, 255), 255),
        (PICTURES, masks(0, 5, -100), {}, "05", masks(0, 1, -100), -100),
        (PICTURES, masks(0, 128, 255), {}, ["0", "128", "255"], masks(0, 1, 2), None),
        ({"a": FLAT, "b": PICTURES}, masks(0, 1, 2), {}, "012", masks(0, 1, 2), None),
        (np.stack([PICTURES] * 3, axis=1), masks(0, 1, 2), {}, "012", masks(0, 1, 2), None),
        (FLAT, np.array([0, -100, 1, 1]), {}, "01", [0, -100, 1, 1], -100),
        (FLAT, np.resize([1, np.nan, 0], (4, 2)), {"ignore": -1}, "01", np.resize([1, -1, 0], (4, 2)), -1),
        (FLAT, pd.get_dummies(list("baab")), {}, "ab", [1, 0, 0, 1], None),
        (np.arange(12).reshape(4, 3), np.resize([-100, 0, 1], (4, 3)), {}, "01", [[-100, 0, 1]] * 4, -100),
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


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (FLAT, np.arange(8).reshape(4, 2)),
        (masks(0, 1, 2), masks(0, 1, 2)),
        (np.ones((4, 2, 2, 3)), np.resize(range(5), (4, 2, 2, 3))),
    ],
    ids=["counts", "autoencoder", "colours"],
)
def test_amounts_stay_amounts(x, y):
    assert datasets.from_arrays(x, y).classes is None


PADDED = np.array([[3, 1, 2, 0, 0], [2, 1, 3, 1, 2]])


@pytest.mark.parametrize("kind", ["auto", "next_token"])
@pytest.mark.parametrize("ids", [PADDED, PADDED[:, ::-1]], ids=["right", "left"])
def test_padding_is_found_on_either_side(ids, kind):
    for x in (ids[:, :-1], {"input_ids": ids[:, :-1], "attention_mask": np.sign(ids[:, :-1])}):
        source = datasets.from_arrays(x, ids[:, 1:], kind=kind)
        assert (source.classes, source.ignore) == (4, 0)


def test_whole_amounts_in_a_dict_are_standardised_and_no_ids():
    income = np.array([20_000, 30_000, 50_000, 90_000])
    source = datasets.from_arrays({"income": income, "user_id": np.arange(4)}, [0, 1, 0, 1])
    np.testing.assert_allclose(source.train["x/income"], (income - income.mean()) / income.std(), 1e-5)
    assert (source.train["x/user_id"].tolist(), source.vocabulary) == ([0, 1, 2, 3], 4)


def test_several_label_columns_in_any_spelling():
    frame = pd.DataFrame({"x": FLAT[:, 0], "a": ["Yes", "no", "NA", "Y"], "b": ["T", "?", "F", "positive"]})
    assert datasets.from_frame(frame, "a,b", ignore=-1).train["y"].T.tolist() == [[1, 0, -1, 1], [1, -1, 0, 1]]


@pytest.mark.parametrize(
    ("rare", "common", "positive"),
    [
        ("died", "survived", "died"),
        ("ill", "healthy", "ill"),
        ("no", "Yes", "Yes"),
        ("Positive", "negative", "Positive"),
        ("0", "1", "1"),
    ],
)
def test_the_positive_class_says_yes_or_is_rare(rare, common, positive):
    data = datasets.federate(datasets.from_arrays(np.arange(10.0), [rare] * 2 + [common] * 8), datasets.iid(2))
    assert data.about.classes[data.positive_class] == positive


def test_a_rare_class_gets_its_share_of_the_rows_that_are_held_out():
    source = datasets.from_arrays(np.arange(600.0), np.arange(600) % 100 == 0, clients=np.arange(600) % 3)
    for seed in range(20):
        data = datasets.federate(source, datasets.natural(), seed=seed, test=0.2, validation=0.2)
        assert [split.examples["y"].sum() for split in data.splits().values()] == [4, 1, 1]


def test_a_rotation_turns_masks_too():
    x = np.random.default_rng(0).normal(size=(6, 4, 4, 1))
    data = datasets.rotate(datasets.federate(datasets.from_arrays(x, x > 0), datasets.iid(2)), groups=2)
    np.testing.assert_array_equal(data.train.examples["y"], data.train.examples["x"][..., 0] > 0)


@pytest.mark.parametrize("change", [augment.flip(), augment.crop(2, ignore=255), augment.crop(2, "reflect")])
def test_augmentation_moves_masks_and_a_dicts_images_alike(change):
    x = np.random.default_rng(0).normal(size=(6, 4, 4, 1)).astype(np.float32)
    batch = change({"x": {"a": x, "b": -x, "age": FLAT[0]}, "y": np.uint8(x[..., 0] > 0)}, jax.random.key(0))
    moved = batch["x"]["a"][..., 0]
    assert not np.array_equal(moved, x[..., 0])
    np.testing.assert_array_equal(batch["x"]["b"][..., 0], -moved)
    np.testing.assert_array_equal(batch["y"], np.where(moved == 0, 255, moved > 0))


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
        (PADDED, PADDED, {"vocabulary": 4}, "targets are the inputs"),
        (PADDED[:, :-1], PADDED[:, 1:], {"kind": "next_token", "vocabulary": 4}, "padded with 0"),
        (PICTURES, masks(0, 1, -1, 255), {}, "both -1 and 255"),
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
