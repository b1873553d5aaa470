"""Made-up files in the layouts of TensorFlow Federated's sets."""

import contextlib
import sqlite3
import sys

import h5py
import numpy as np
import pytest
from tensorflow_datasets.proto.tf_example_generated_pb2 import Example

import fedjax_lib as fj
from fedjax_lib import datasets
from fedjax_lib.datasets import records


def save_hdf5(path, clients):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for client, fields in clients.items():
            for field, values in fields.items():
                file[f"examples/{client}/{field}"] = values
    return path


def serialised(example):
    message = Example()
    for field, value in example.items():
        feature = message.features.feature[field]
        if isinstance(value, str):
            feature.bytes_list.value.append(value.encode())
        else:
            values = feature.float_list if np.asarray(value).dtype.kind == "f" else feature.int64_list
            values.value.extend(np.ravel(value * 1).tolist())
    return message.SerializeToString()


def save_sqlite(path, **splits):
    rows = [
        (index, split, client, serialised(dict(zip(fields, values, strict=True))))
        for split, clients in splits.items()
        for client, fields in clients.items()
        for index, values in enumerate(zip(*fields.values(), strict=True))
    ]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE examples (split_name TEXT, client_id TEXT, serialized_example_proto BLOB)")
        database.executemany("INSERT INTO examples VALUES (?, ?, ?)", [row[1:] for row in sorted(rows)])
    return path


@pytest.fixture(params=["hdf5 folder", "hdf5 file", "sqlite"])
def save(request, tmp_path):
    def save(**splits):
        if request.param == "sqlite":
            return save_sqlite(tmp_path / "a set #1?.sqlite", **splits)
        paths = [save_hdf5(tmp_path / f"fed_set_{split}.h5", clients) for split, clients in splits.items()]
        return tmp_path if request.param == "hdf5 folder" else paths[0]

    return save


def writer(*labels):
    pixels = np.zeros((len(labels), 28, 28), np.float32)
    pixels[:, 1, 2] = np.divide(labels, 64)
    return {"pixels": pixels, "label": np.array(labels, np.int32)}


def labels_of(source, split):
    return [int(source.class_names[y]) for y in getattr(source, split)["y"]]


def test_emnist_keeps_its_writers_and_its_split(save):
    path = save(train={"f1": writer(3, 61, 3), "f0": writer(10)}, test={"f0": writer(61), "f1": writer(10, 10)})
    source = datasets.from_path(path)
    assert (labels_of(source, "train"), labels_of(source, "test")) == ([10, 3, 61, 3], [61, 10, 10])
    assert (source.train["x"][:, 1, 2, 0] * 64).tolist() == [10, 3, 61, 3]
    assert source.client_names == ("f0", "f1")
    assert (source.train_clients.tolist(), source.test_clients.tolist()) == ([0, 1, 1, 1], [0, 1, 1])
    assert "tensorflow" not in sys.modules


def test_cifar100s_test_clients_are_not_its_training_clients(save):
    images = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    client = {"image": images, "label": [7, 99], "coarse_label": [1, 19]}
    source = datasets.from_path(path := save(train={"0": client, "1": client}, test={"0": client}))
    np.testing.assert_array_equal(source.train["x"][:2], images, strict=True)
    assert (source.class_names, source.test_clients) == (("7", "99"), None)
    assert datasets.from_path(path, "coarse_label").class_names == ("1", "19")


def test_shakespeares_snippets(save):
    speech = "To be, or not to be. " * 5
    source = datasets.from_path(save(train={"A": {"snippets": [speech, "Ay"]}}, test={"A": {"snippets": ["Été"]}}))
    for split, text in ((source.train, f"{speech}\nAy\n"), (source.test, "Été\n")):
        assert "".join(source.class_names[token] for token in split["y"].ravel()) == text[1:]
    assert source.train["x"].shape == (2, 80)


def test_stack_overflow_trains_on_neither_its_test_nor_its_held_out_users(save):
    def user(*sentences):
        kinds = ["answer", "question"][: len(sentences)]
        return {"tokens": list(sentences), "type": kinds, "tags": ["c|c++"] * len(kinds), "score": [1] * len(kinds)}

    path = save(train={"1": user("use c++ .", "why c++")}, held_out={"10": user("apart")}, test={"1": user("why not")})
    source = datasets.from_path(path)
    assert [source.class_names[token] for token in source.test["y"][0]] == ["why", "<UNK>", "<EOS>", ""]
    assert (source.size, source.client_names, "apart" in source.class_names) == (2, ("1",), False)
    assert datasets.from_path(path, "type").class_names == ("answer", "question")
    with pytest.raises(fj.UsageError, match="several labels"):
        datasets.from_path(path, "tags")


def test_celeba_and_the_choice_of_a_subset(tmp_path):
    face = {"image": np.full((2, 84, 84, 3), 200), "smiling": [True, False], "male": [False, True]}
    splits = {
        "split_by_clients_train": {"a": face},
        "split_by_clients_test": {"b": face},
        "split_by_examples_train": {"a": face, "b": face},
        "split_by_examples_test": {"a": face},
    }
    source = datasets.from_path(path := save_sqlite(tmp_path / "celeba.sqlite", **splits))
    assert (source.train["x"].shape, source.train["x"].dtype) == ((2, 84, 84, 3), np.uint8)
    assert (source.train["y"].tolist(), source.test_clients.tolist()) == ([1, 0], [1, 1])
    assert datasets.from_tff(path, "male", subset="split_by_examples").train["y"].tolist() == [0, 1, 0, 1]
    with pytest.raises(fj.UsageError, match="subset"):
        datasets.from_tff(path, subset="by_hair")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "test"),
        ("a", "a_test"),
        ("SetTrain", "SetTest"),
        ("Train/a", "TEST/a"),
        ("latest_train", "latest_val"),
    ],
)
def test_a_test_file_is_never_trained_on(tmp_path, train, test):
    save_hdf5(tmp_path / f"{train}.h5", {"u": writer(0, 1)})
    held_out = save_hdf5(tmp_path / f"{test}.h5", {"u": writer(1)})
    for source in (datasets.from_path(tmp_path), datasets.from_path(tmp_path, test=held_out)):
        assert (labels_of(source, "train"), labels_of(source, "test")) == ([0, 1], [1])


def test_files_that_leave_the_split_open_are_refused(tmp_path):
    first, second = (save_hdf5(tmp_path / f"{name}.h5", {"u": writer(0, 1)}) for name in ("one", "two"))
    assert datasets.from_path(tmp_path, test=second).size == 2
    with pytest.raises(fj.UsageError, match="several sets: one, two"):
        datasets.from_path(tmp_path)
    with pytest.raises(fj.UsageError, match="only the training split"):
        datasets.from_path(first, test=first)
    with pytest.raises(fj.UsageError, match="no training split"):
        datasets.from_path(second.rename(tmp_path / "one_test.h5"))


def test_a_set_that_is_too_large_is_read_in_part(save, monkeypatch, tmp_path):
    clients = {name: writer(0, 1) for name in "abcdef"}
    path = save(train=clients, test={name: clients[name] for name in "bcd"})
    monkeypatch.setattr(records, "MOST_BYTES", 30_000)
    with pytest.raises(fj.UsageError, match=r"18 examples.*most_clients"):
        datasets.from_path(path)
    source = datasets.from_tff(path, most_clients=2)
    assert (source.client_names, source.test_clients.tolist()) == (("a", "b"), [1, 1])


def test_a_command_trains_on_a_subset(tmp_path):
    clients = {name: writer(0, 1) for name in "abc"}
    path = save_sqlite(tmp_path / "emnist_all.sqlite", all_train=clients, digits_only_train={"a": writer(4, 5, 5)})
    assert datasets.from_path(path).size == 6
    settings = "data.name=tff", f"data.path={path}", "data.subset=digits_only", "partition.test=0.34", "rounds=1"
    run = fj.run(*settings, "model.name=linear", "execution.devices=1", out=tmp_path / "run")
    assert run.probabilities(writer(4)["pixels"]).columns.tolist() == [4, 5]


def test_other_and_damaged_files_are_named(tmp_path):
    with h5py.File(tmp_path / "plain.h5", "w") as file:
        file["x"] = np.zeros(3)
    save_hdf5(tmp_path / "lacking.h5", {"a": writer(0, 1), "b": {"pixels": writer(0)["pixels"]}})
    save_hdf5(tmp_path / "uneven.h5", {"a": writer(0, 1) | {"label": [0, 1, 1]}})
    (tmp_path / "cut.h5").write_bytes((tmp_path / "uneven.h5").read_bytes()[:3000])
    (tmp_path / "text.sqlite").write_text("no database " * 20)
    (tmp_path / "set.sqlite.lzma").touch()
    with contextlib.closing(sqlite3.connect(save_sqlite(tmp_path / "bad.db", train={"a": writer(0, 1)}))) as database:
        database.executescript("UPDATE examples SET serialized_example_proto = substr(serialized_example_proto, 1, 99)")
    for name, message in {
        "plain.h5": "/examples/CLIENT/FIELD",
        "lacking.h5": "client 'b' has no array 'label'",
        "uneven.h5": "equally many",
        "cut.h5": "Cannot read",
        "text.sqlite": "not a database",
        "set.sqlite.lzma": "Unpack",
        "bad.db": "Cannot read",
    }.items():
        with pytest.raises(fj.UsageError, match=message):
            datasets.from_path(tmp_path / name)
