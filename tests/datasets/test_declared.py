"""Encodings from public knowledge, which no client's rows can move."""

import json
import shlex

import jax
import numpy as np
import pytest
from PIL import Image

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models
from fedjax_lib.datasets.encoding import Encoding

DECLARED = {"ranges": {"salary": (0, 120)}, "categories": {"ward": ["a", "b"], "ill": ["no", "yes"]}}
PUBLIC = {"salary": [10, 30, 50], "ward": ["a", "b", "a"], "ill": ["no", "yes", "no"]}


def table(first_client=((40, "a", "no"),) * 10):
    rng = np.random.default_rng(0)
    rows = [("h0", *row) for row in first_client]
    rows += [(f"h{1 + i % 3}", int(rng.integers(100)), "ab"[i % 2], ("no", "yes")[i % 5 == 0]) for i in range(60)]
    return dict(zip(("site", "salary", "ward", "ill"), map(list, zip(*rows, strict=True)), strict=True))


def federation(frame, **options):
    source = datasets.from_frame(frame, "ill", "site", **options)
    return datasets.federate(source, datasets.natural(), test=0.2, validation=0.2)


@pytest.mark.filterwarnings("ignore:Column")
@pytest.mark.parametrize("known", [DECLARED, {"public": PUBLIC}, {"public": PUBLIC, "ranges": DECLARED["ranges"]}])
def test_one_client_moves_nothing_of_the_others(known):
    strange = [(10**9, "rare disease", "yes"), (None, "b", "no"), (3, "a", "no")]
    usual, changed = federation(table(), **known), federation(table(strange), **known)
    assert changed.about.encoding.to_json() == usual.about.encoding.to_json()
    assert changed.about.notes == usual.about.notes
    for name, split in usual.splits().items():
        for client in (1, 2, 3):
            jax.tree.map(np.testing.assert_array_equal, changed.splits()[name].client(client), split.client(client))


def test_a_range_clips_and_scales_and_new_rows_are_read_alike():
    frame = {"salary": [0, 60, 500, None], "ward": ["a", "B", "c", "a"], "age": [1, 2, 3, 4], "ill": ["no"] * 4}
    with pytest.warns(UserWarning, match="1 of 4 values are clipped|'c', not among"):
        source = datasets.from_frame(frame, "ill", **DECLARED)
    expected = [[-(3**0.5), 1, 0], [0, 0, 1], [3**0.5, 0, 0], [0, 1, 0]]
    np.testing.assert_allclose(source.train["x"], expected, atol=1e-6)
    assert (source.class_names, source.notes) == (
        ("no", "yes"),
        ("These columns are left out, as they are not declared: age.",),
    )
    with pytest.warns(UserWarning, match="unknown from training|no number"):
        np.testing.assert_array_equal(Encoding.from_json(source.encoding.to_json()).transform(frame), source.train["x"])


def test_a_star_declares_many_columns_and_the_label_has_a_range_of_its_own():
    frame = {"dose [1]": [0, 2], "dose [2]": [1, 1], "cost": [100, 400]}
    source = datasets.from_frame(frame, "cost", ranges={"dose [*]": (0, 2), "cost": (0, 200)})
    assert list(source.encoding.columns()) == ["dose [1]", "dose [2]"]
    np.testing.assert_allclose(source.train["y"], [0, 3 * 3**0.5], rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranges": {"salary": (0, 120)}}, "The label 'ill' is not declared"),
        ({"categories": {"ill": ["no", "yes"]}}, "No column to predict 'ill' from is declared"),
        (DECLARED | {"ranges": {"salry": (0, 1)}}, "Did you mean 'salary'"),
        (DECLARED | {"ranges": {"salary": (5, 5)}}, "the lowest and then the highest"),
        (DECLARED | {"ranges": {"salary": "LOW,HIGH"}}, "must be two numbers"),
        (DECLARED | {"ranges": {"ward": (0, 1)}}, "a second time"),
        (DECLARED | {"categories": {"ill": "A,B,..."}}, "must list every value"),
        (DECLARED | {"categories": {"ill": ["no", "maybe"]}}, "is no known label"),
        (DECLARED | {"ranges": None, "features": ["salary"]}, "'salary', which is not declared"),
        (DECLARED | {"sensitive": "salary"}, "whose groups are not declared"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(fj.UsageError, match=message):
        datasets.from_frame(table(), "ill", "site", **options)


def test_no_other_cell_decides_how_a_number_is_read(tmp_path):
    (tmp_path / "a.csv").write_text("dose;ill\n1,250;no\n2,5;yes\n")
    known = {"ranges": {"dose": (0, 2.5)}, "categories": {"ill": ["no", "yes"]}}
    with pytest.raises(fj.UsageError, match="Say which"):
        datasets.from_path(tmp_path / "a.csv", "ill", **known)
    assert datasets.from_path(tmp_path / "a.csv", "ill", decimal=",", **known).train["x"][0] == 0


def test_the_clients_own_file_is_not_public(tmp_path):
    (tmp_path / "a.csv").write_text("dose,label\n1,no\n2,yes\n")
    with pytest.raises(fj.UsageError, match="among the clients' data"):
        datasets.from_path(tmp_path, public=tmp_path / "a.csv")


def test_privacy_refuses_a_fitted_encoding_in_python_too():
    algorithm = algorithms.dp_fedavg(fj.classification(models.Linear(2)), noise_multiplier=1.0)
    with pytest.raises(fj.UsageError, match=r"ranges=\{'salary': \(LOW, HIGH\)\}, categories=\{'ward': .*'ill'"):
        algorithm.init(jax.random.key(0), federation(table()))
    assert algorithm.init(jax.random.key(0), federation(table(), **DECLARED)).round == 0


def test_the_refusal_for_a_wide_table_is_short_and_names_the_label():
    frame = {f"gene {index}": [0.5, 1.5] for index in range(500)} | {"cost": [0.5, 2.5]}
    line = datasets.from_frame(frame, "cost").undeclared.as_settings().splitlines()[3]
    assert shlex.split(line)[-3:] == [f"data.ranges.{name}=LOW,HIGH" for name in ("gene 2", "*", "cost")]


def test_a_vocabulary_comes_from_public_texts():
    texts, labels = ["my secret is good", "my secret is bad"], ["up", "down"]
    assert "public=DATA" in str(datasets.from_arrays(texts, labels, categories={"label": labels}).undeclared)
    source = datasets.from_arrays(texts, labels, public=(["good good", "bad bad"], labels))
    assert (source.encoding.inputs["words"], source.undeclared) == (["bad", "good"], None)


def test_arrays_need_their_label_declared_and_are_scaled_by_public_ones_alone(tmp_path):
    x = np.array([[100.0], [300.0]])
    np.savez(tmp_path / "own.npz", x=x, y=[1, 2])
    np.savez(tmp_path / "public.npz", x=x - 100, y=[1, 2])
    assert datasets.from_path(tmp_path / "own.npz").undeclared.categories == ["label"]
    declared = datasets.from_path(tmp_path / "own.npz", categories={"label": [0, 1, 2]})
    assert (declared.train["x"].tolist(), declared.train["y"].tolist()) == (x.tolist(), [1, 2])
    assert declared.undeclared.ranges == ["x"]
    ranged = datasets.from_path(tmp_path / "own.npz", categories={"label": [0, 1, 2]}, ranges={"x": (0, 200)})
    assert ranged.undeclared is None
    for inputs in (ranged.train["x"], ranged.encoding.transform(x)):
        np.testing.assert_allclose(inputs, [[0], [3**0.5]], atol=1e-6)
    assert datasets.from_path(tmp_path / "own.npz", public=tmp_path / "public.npz").train["x"].tolist() == [[0], [2]]


def test_images_need_their_classes_and_no_image_decides_the_channels(tmp_path):
    for name, mode in {"cat": "L", "dog": "RGB"}.items():
        (tmp_path / name).mkdir()
        Image.new(mode, (2, 2)).save(tmp_path / name / "a.png")
    classes = {"label": ["bird", "cat", "dog"]}
    assert datasets.from_path(tmp_path).undeclared.categories == ["label"]
    with pytest.raises(fj.UsageError, match="shape=2,2,3"):
        datasets.from_path(tmp_path, categories=classes)
    assert datasets.from_path(tmp_path, shape=(2, 2, 3), categories=classes).train["y"].tolist() == [1, 2]


def test_an_alphabet_is_declared(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps({"user_data": {"u": {"x": ["ab", "b "], "y": [" ", "a"]}}}))
    assert datasets.from_path(path).undeclared.categories == ["label"]
    assert datasets.from_path(path, categories={"label": list("abc")}).class_names == ("", " ", "a", "b", "c")


def test_parties_declare_their_columns(tmp_path):
    (tmp_path / "a.csv").write_text("id,salary,ill\n1,60,no\n2,120,yes\n")
    (tmp_path / "b.csv").write_text("id,ward\n2,b\n1,a\n")
    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    assert datasets.from_parties(paths, "id", "ill", private=False).undeclared.ranges == ["salary"]
    with pytest.warns(UserWarning, match="is party"):
        source = datasets.from_parties(paths, "id", "ill", private=False, **DECLARED)
    np.testing.assert_allclose(sorted(source.train["x"].tolist()), [[0, 1, 0], [3**0.5, 0, 1]], atol=1e-6)
