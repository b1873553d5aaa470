"""A user's arrays, images, LEAF files and Hugging Face data sets."""

import json
import pickle

import numpy as np
import pytest
from PIL import Image

import fedjax_lib as fj
from fedjax_lib import datasets

X, Y = np.arange(24, dtype=np.float32).reshape(6, 4), np.array([5, 7, 5, 7, 9, 9])


def test_an_npz_file(tmp_path):
    np.savez(tmp_path / "a.npz", X_train=X, y_train=Y, test_x=X[:2], test_y=Y[:2, None], client=list("ababab"), z=Y)
    source = datasets.from_path(tmp_path / "a.npz", shape=(2, 2))
    np.testing.assert_array_equal(source.train["x"], X.reshape(6, 2, 2))
    assert (source.class_names, source.test["y"].tolist()) == (("5", "7", "9"), [0, 1])
    assert (source.train_clients.tolist(), source.test_clients) == ([0, 1] * 3, None)
    assert "arrays z are not used" in source.notes[0]


def test_a_folder_of_npz_files_is_a_client_each(tmp_path):
    for name, rows in {"b": slice(4), "a": slice(4, 6)}.items():
        np.savez(tmp_path / f"{name}.npz", x=X[rows], y=Y[rows])
    data = datasets.federate(datasets.from_path(tmp_path, scale_arrays=False), datasets.natural())
    assert (data.about.clients, data.train.client(0)["x"].tolist()) == (("a", "b"), X[4:].tolist())


@pytest.mark.parametrize("unit", [1e-3, 1e4])
def test_flat_arrays_in_other_units_are_standardised_and_so_are_new_rows(tmp_path, unit):
    np.savez(tmp_path / "a.npz", x=X * unit, y=Y)
    source = datasets.from_path(tmp_path / "a.npz")
    np.testing.assert_allclose(source.train["x"], (X - X.mean(axis=0)) / X.std(axis=0), atol=1e-5)
    np.testing.assert_array_equal(source.encoding.transform(X * unit), source.train["x"])
    np.savez(tmp_path / "a.npz", x=X / 24, y=Y)
    np.testing.assert_array_equal(datasets.from_path(tmp_path / "a.npz").train["x"], X / 24)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([Trap()] * 6), y=Y)
    for name in ("a.pkl", "b.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(Trap()))
    for name, message in {"a.npz": "never unpickled", "a.pkl": "ever unpickled", "b.npz": "Cannot read"}.items():
        with pytest.raises(fj.UsageError, match=message):
            datasets.from_path(tmp_path / name)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:5], Y, "equally many"),
        (np.where(X == 9, np.nan, X), Y, "index 2 is not finite"),
        ([[1], [2, 3]], [0, 1], "differ in shape"),
        (X, ["a", None, "b", "a", "b", "a"], "missing"),
        (X, np.zeros(6), "from 2 to"),
        (X[:0], Y[:0], "no training examples"),
    ],
)
def test_arrays_that_cannot_be_used(x, y, message):
    with pytest.raises(fj.UsageError, match=message):
        datasets.from_arrays(x, y)


def test_words_come_from_the_training_texts_alone():
    source = datasets.from_arrays(["Good, good film", "bad film", "bad"], list("pnn"), test=(["new new film"], ["p"]))
    assert (source.encoding.inputs["words"], source.vocabulary) == (["bad", "film", "good"], 5)
    assert source.test["x"][0, :4].tolist() == [1, 1, 3, 0]


def save_image(path, shade, size=(4, 3), mode="L"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, shade).convert(mode).save(path)


def test_image_folders(tmp_path):
    for shade, name in enumerate(["train/u/cat/a.png", "train/v/cat/a.PNG", "train/v/dog/b.bmp", "test/v/dog/a.png"]):
        save_image(tmp_path / name, shade)
    (tmp_path / "train/u/cat/._a.png").write_text("Left by macOS")
    source = datasets.from_path(tmp_path)
    assert (source.train["x"].shape, source.train["x"][:, 0, 0, 0].tolist()) == ((3, 3, 4, 1), [0, 1, 2])
    assert (source.class_names, source.train["y"].tolist()) == (("cat", "dog"), [0, 0, 1])
    assert (source.client_names, source.test_clients.tolist()) == (("u", "v"), [1])

    save_image(tmp_path / "test/u/cat/large.png", 9, (8, 8), "RGBA")
    with pytest.raises(fj.UsageError, match=r"large\.png is \(8, 8\)"):
        datasets.from_path(tmp_path)
    assert datasets.from_path(tmp_path, shape=(2, 5)).test["x"].shape == (2, 2, 5, 3)
    (tmp_path / "test/u/cat/large.png").write_bytes(b"\x89PNG")
    with pytest.raises(fj.UsageError, match=r"Cannot read .*large\.png"):
        datasets.from_path(tmp_path)


def save_leaf(path, **users):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({"users": list(users), "user_data": {u: {"x": x, "y": y} for u, (x, y) in users.items()}})
    )


def test_leaf_files_that_list_their_users_in_different_orders(tmp_path):
    save_leaf(tmp_path / "train/0.json", b=(X[:3].tolist(), [0, 1, 1]), c=([], []))
    save_leaf(tmp_path / "train/1.json", a=(X[3:].astype(str).tolist(), [1, 0, 0]))
    save_leaf(tmp_path / "test/0.json", a=(X[3:4].tolist(), [1]), b=(X[:1].tolist(), [0]))
    data = datasets.federate(datasets.from_path(tmp_path, shape=(2, 2, 1)), datasets.natural())
    assert data.about.clients == ("a", "b")
    assert [[split.client(k)["x"][0, 0, 0, 0] for k in (0, 1)] for split in (data.train, data.test)] == [[12, 0]] * 2


def test_leafs_next_characters(tmp_path):
    save_leaf(tmp_path / "a.json", king=(["to b", "o be"], ["e", " "]))
    source = datasets.from_path(tmp_path / "a.json")
    assert ["".join(source.class_names[token] for token in row) for row in source.train["y"]] == ["o be", " be "]


def test_an_option_without_effect_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    with pytest.raises(fj.UsageError, match="sensitive does not apply"):
        datasets.from_path(tmp_path / "a.npz", sensitive="x")


@pytest.mark.parametrize(
    ("columns", "shape"),
    [
        ({"image": [Image.new("RGB", (4, 3), shade) for shade in range(6)], "file": list("uvwxyz")}, (6, 3, 4, 3)),
        ({"text": ["a b", "b a"] * 3}, (6, 6)),
        ({"vector": X.tolist()}, (6, 4)),
        ({"size": X[:, 0], "colour": ["red", "blue"] * 3}, (6, 3)),
    ],
)
def test_hugging_face_data_sets(columns, shape):
    import datasets as hugging_face

    def split(labels):
        made = hugging_face.Dataset.from_dict({**columns, "label": labels, "user": list("aabbcc")})
        return made.cast_column("label", hugging_face.ClassLabel(names=["z", "y", "x"]))

    splits = hugging_face.DatasetDict(train=split([0, 2] * 3), test=split([-1] * 6), validation=split([1] * 6))
    splits["train"] = splits["train"].select([1, 0, 2, 3, 4, 5])
    source = datasets.from_huggingface(splits, client="user")
    assert (source.train["x"].shape, source.class_names, source.client_names) == (shape, tuple("zyx"), tuple("abc"))
    assert (source.train["y"].tolist(), source.test["y"].tolist()) == ([2, 0, 0, 2, 0, 2], [1] * 6)


def test_leafs_tweets(tmp_path):
    save_leaf(tmp_path / "a.json", ann=([["1", "Monday", "NO_QUERY", "ann", text] for text in ("so so", "so")], [0, 1]))
    assert datasets.from_path(tmp_path / "a.json").encoding.inputs["words"] == ["so"]
