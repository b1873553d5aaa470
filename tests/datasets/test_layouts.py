"""However files are laid out, no test row is trained on."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedjax_lib as fj
from fedjax_lib import datasets

SITES = ("east", "west")


def rows(seed, count):
    return pd.DataFrame({"level": np.random.default_rng(seed).normal(size=count), "label": np.arange(count) % 2})


def save(path, frame):
    path.parent.mkdir(parents=True, exist_ok=True)
    x = frame[["level"]].to_numpy()
    if path.suffix == ".npz":
        np.savez(path, x=x, y=frame["label"])
    elif path.suffix == ".json":
        path.write_text(json.dumps({"user_data": {"u": {"x": x.tolist(), "y": frame["label"].tolist()}}}))
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False)


def lay_out(root, train, test=(), others=()):
    """Training files of 30 rows, test files of 12, and others of 7."""
    sizes = {**dict.fromkeys(train, 30), **dict.fromkeys(test, 12), **dict.fromkeys(others, 7)}
    for seed, (name, size) in enumerate(sizes.items()):
        save(root / name, rows(seed, size))
    return root


def sizes(source):
    return source.size, 0 if source.test is None else len(source.test["y"])


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("{}.csv", "{}_test.csv"),
        ("{}.csv", "test/{}.csv"),
        ("{}.csv", "{}test.csv"),
        ("{}.csv", "{} (hold-out).csv"),
        ("{}/train.csv", "{}/test.csv"),
        ("{}/Train.xlsx", "{}/Validation.xlsx"),
        ("{}_train.npz", "{}_val.npz"),
        ("train-{}.jsonl", "dev-{}.jsonl"),
        ("{}Train.parquet", "{}Test.parquet"),
        ("Training/{}.csv", "TESTING/{}.csv"),
        ("train_data/{}.csv", "test set/{}.csv"),
        ("trainset/{}.csv", "valid/{}.csv"),
        ("heart_train/{}.csv", "heart_test/{}.csv"),
        ("{}.train.csv.gz", "{}.test.csv.gz"),
        ("{}.data", "{}.test"),
        ("{}.txt", "{}_test.txt"),
    ],
)
def test_each_site_has_a_training_and_a_test_file(tmp_path, train, test):
    source = datasets.from_path(lay_out(tmp_path, map(train.format, SITES), map(test.format, SITES)))
    assert (sizes(source), source.client_names) == ((60, 24), SITES)
    assert sorted(source.test_clients) == [0] * 12 + [1] * 12


@pytest.mark.parametrize("ending", [".csv", ".npz", ".xlsx", ".jsonl", ".json"])
@pytest.mark.parametrize("names", [("train", "test"), ("heart_train", "heart_test"), ("KDDTrain+_20", "KDDTest+")])
def test_a_training_file_beside_a_test_file(tmp_path, names, ending):
    source = datasets.from_path(lay_out(tmp_path, [names[0] + ending], [names[1] + ending], ["val" + ending]))
    assert sizes(source) == (30, 12)
    assert source.client_names == (("u",) if ending == ".json" else None)


@pytest.mark.parametrize("test", ["test.csv", "Test/part.csv", "global_test.csv", "validation.csv", "holdout/a.csv"])
def test_a_test_set_that_is_no_site_s(tmp_path, test):
    source = datasets.from_path(lay_out(tmp_path, ["east.csv", "west.csv"], [test]))
    assert (sizes(source), source.client_names, source.test_clients) == ((60, 12), SITES, None)


@pytest.mark.parametrize(
    "names", [("latest", "contest"), ("Val d'Aran", "east"), ("blood_test_a", "blood_test_b"), ("Train station", "zoo")]
)
def test_names_that_only_look_like_a_split(tmp_path, names):
    source = datasets.from_path(lay_out(tmp_path, [f"{name}.csv" for name in names]))
    assert (sizes(source), set(source.client_names)) == ((60, 0), set(names))


@pytest.mark.parametrize("apart", ["kept.csv", "kept"])
def test_the_test_set_is_named_and_lies_in_the_folder(tmp_path, apart):
    lay_out(tmp_path / "all", ["east.csv", "west.csv"], ["kept.csv" if "." in apart else "kept/x.csv"])
    (tmp_path / "link").symlink_to(tmp_path / "all")
    source = datasets.from_path(tmp_path / "all", test=tmp_path / "link" / apart)
    assert (sizes(source), source.client_names) == ((60, 12), SITES)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["east.csv", "Test Valley.csv"], "may be a client or test data"),
        (["train.csv", "test.csv", "full.csv"], "full.csv beside it as neither"),
        (["train/east.csv", "train/east_test.csv", "test/east.csv"], "both training and test"),
        (["east.csv", "north_val.csv"], "may be a client or validation data"),
        (["test.csv", "val.csv"], "none is left to train on"),
    ],
)
def test_a_layout_that_could_be_read_two_ways(tmp_path, names, message):
    with pytest.raises(fj.UsageError, match=message):
        datasets.from_path(lay_out(tmp_path, names))


@pytest.mark.parametrize("ending", [".csv", ".npz"])
def test_rows_in_both_splits(tmp_path, ending):
    everything = tmp_path / f"all{ending}"
    test = tmp_path / f"part{ending}"
    save(everything, rows(0, 60))
    with pytest.raises(fj.UsageError, match="holds all the training data"):
        datasets.from_path(everything, test=everything)
    save(test, rows(0, 60)[40:])
    with pytest.raises(fj.UsageError, match="20 of the 20 test rows are also training rows"):
        datasets.from_path(everything, test=test)
    save(test, pd.concat([rows(0, 60)[:3], rows(1, 20)]))
    source = datasets.from_path(everything, test=test)
    assert sizes(source) == (57, 23)
    assert not np.isin(source.test["x"], source.train["x"]).any()


def test_rows_that_are_equal_by_chance_stay():
    rng = np.random.default_rng(0)
    train, test = (pd.DataFrame(rng.integers(3, size=(300, 5)), columns=[*"abcd", "label"]) for _ in range(2))
    assert sizes(datasets.from_frame(train, test=test)) == (300, 300)


@pytest.mark.parametrize("copy", ["pooled.csv", "east.xlsx"])
def test_a_file_that_repeats_others(tmp_path, copy):
    lay_out(tmp_path, ["east.csv", "west.csv"])
    save(tmp_path / copy, pd.concat([rows(0, 30), rows(1, 30)]).round(8) if "csv" in copy else rows(0, 30).round(8))
    for seed, site in enumerate(SITES):
        save(tmp_path / f"{site}.csv", rows(seed, 30).round(8))
    with pytest.raises(fj.UsageError, match=f"{copy}.* repeats the rows"):
        datasets.from_path(tmp_path)


def test_a_column_says_which_rows_are_for_testing():
    frame = rows(0, 40).assign(site=["a", "b"] * 20, Split=["train", "TRAIN", "Test", "val"] * 10)
    source = datasets.from_frame(frame, client="site")
    assert (sizes(source), source.train["x"].shape[1], set(source.test_clients)) == ((20, 10), 1, {0})


def test_files_of_several_formats_beside_their_notes(tmp_path):
    lay_out(tmp_path, ["a.csv", "b.xlsx", "c.jsonl", "d.dat"])
    (tmp_path / "README.txt").write_text("Levels, and labels.\nAsk us.\n")
    (tmp_path / "~$b.xlsx").write_text("Open in a spreadsheet")
    pd.DataFrame({"column": ["level", "label"], "meaning": ["A level", "Ill"]}).to_excel(tmp_path / "codebook.xlsx")
    source = datasets.from_path(tmp_path)
    assert (source.size, source.client_names) == (120, tuple("abcd"))
    assert "2 other files are not read" in source.notes[0]


def test_a_site_whose_workbook_lacks_the_label_is_not_passed_over(tmp_path):
    for seed, label in enumerate(["label", "lable"]):
        rows(seed, 30).assign(age=3).rename(columns={"label": label}).to_excel(tmp_path / f"{seed}.xlsx", index=False)
    with pytest.raises(fj.UsageError, match=r"lacks the column 'lable', which .*1\.xlsx"):
        datasets.from_path(tmp_path)


@pytest.mark.parametrize(
    ("train", "test", "clients"),
    [
        ("Training/{}", "Testing/{}", None),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", None),
        ("{}", "test/{}", None),
        ("{}/train", "{}/val", None),
        ("east/train/{}", "east/test/{}", ("east",)),
        ("train/east/{}", "valid/east/{}", ("east",)),
    ],
)
def test_folders_of_images(tmp_path, train, test, clients):
    for shade, (folder, label) in enumerate((each, label) for each in (train, test) for label in ("bus", "tram")):
        (tmp_path / folder.format(label)).mkdir(parents=True)
        Image.new("L", (2, 2), shade).save(tmp_path / folder.format(label) / "test.png")
    source = datasets.from_path(tmp_path)
    assert [split["x"][:, 0, 0, 0].tolist() for split in (source.train, source.test)] == [[0, 1], [2, 3]]
    assert (source.class_names, source.client_names) == (("bus", "tram"), clients)


def test_a_class_of_images_may_be_trains(tmp_path):
    for label in ("bus", "train"):
        (tmp_path / label).mkdir()
        Image.new("L", (2, 2)).save(tmp_path / label / "a.png")
    assert datasets.from_path(tmp_path).class_names == ("bus", "train")


@pytest.mark.parametrize(
    ("column", "train", "test"),
    [("is_test", 0, 1), ("IsTrain", True, False), ("test flag", "no", "Yes"), ("Usage", "Training", "PublicTest")],
)
def test_a_column_that_flags_the_test_rows(column, train, test):
    frame = {"x": np.linspace(0, 1, 12), "label": [0, 1] * 6, column: [train] * 9 + [test] * 3}
    source = datasets.from_frame(frame)
    assert (source.train["x"].shape, source.test["x"].shape) == ((9, 1), (3, 1))


def test_pairs_of_files_marked_tr_and_te(tmp_path):
    for start, name in enumerate(["site1_tr", "site1_te", "site2_tr", "site2_te"]):
        (tmp_path / f"{name}.csv").write_text(f"x,label\n{start}.5,a\n{start}.25,b\n")
    source = datasets.from_path(tmp_path)
    assert (source.client_names, source.size, source.test_clients.tolist()) == (("site1", "site2"), 4, [0, 0, 1, 1])


def test_clients_numbered_as_parts_stay_apart():
    source = datasets.from_arrays(np.arange(4.0), [0, 1, 0, 1], clients=["1.1", "1.10", "1.9", "1.9"])
    assert source.client_names == ("1.1", "1.10", "1.9")
