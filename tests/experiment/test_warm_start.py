"""Runs that start from another run's weights, or from a file's."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from commands import assert_same_run, cli
from flax import nnx, serialization, traverse_util

import fedjax_lib as fj
from fedjax_lib.datasets.encoding import encode
from fedjax_lib.datasets.inputs import Words
from fedjax_lib.datasets.records import Categories, Records

SMALL = {"model.name": "linear", "partition.clients": 4, "execution.devices": 1, "rounds": 2, "output.report": False}
STILL = {"algorithm.learning_rate": 0.0, "rounds": 1}
PRIVATE = {"privacy.name": "central", "privacy.noise_multiplier": 1.0}
pytestmark = pytest.mark.xdist_group("warm_start")


def run(out, *settings, **options):
    return fj.run(SMALL, *settings, out=out, quiet=True, **options)


def assert_same_model(model, expected):
    jax.tree.map(np.testing.assert_array_equal, model, expected)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return run(tmp_path_factory.mktemp("source"), "seed=5")


@pytest.fixture
def source(original, tmp_path):
    return fj.load(shutil.copytree(original.path, tmp_path / "source"))


def save(path, arrays):
    if path.suffix == ".npz":
        np.savez(path, **arrays)
    elif path.suffix == ".safetensors":
        safetensors.numpy.save_file(arrays, path)
    else:
        path.write_bytes(serialization.msgpack_serialize(traverse_util.unflatten_dict(arrays, sep="/")))
    return path


def test_a_run_starts_from_a_run_by_a_relative_path(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    warm = run("warm", STILL, "model.start_from=source")
    assert_same_model(warm.model(), source.model())
    assert warm.config["model"]["start_from"] == str(source.path)


@pytest.mark.parametrize(
    ("name", "separator", "only_params", "dtype"),
    [
        ("w.msgpack", "/", False, np.float32),
        ("w.npz", "/", True, np.float64),
        ("w.safetensors", ".", False, np.float16),
        ("w.safetensors", "/", True, jnp.bfloat16),
    ],
)
def test_a_run_starts_from_a_file(source, tmp_path, name, separator, only_params, dtype):
    model = jax.tree.map(lambda leaf: leaf.astype(dtype), source.model())
    file = save(tmp_path / name, traverse_util.flatten_dict(model["params"] if only_params else model, sep=separator))
    warm = run(tmp_path / "warm", STILL, {"model.start_from": file})
    assert_same_model(warm.model(), jax.tree.map(lambda leaf: leaf.astype(np.float32), model))
    assert "only its shapes are checked" in warm.summary["notes"][0]


class Normed(nnx.Module):
    def __init__(self, outputs: int, rngs):
        self.norm = nnx.BatchNorm(64, rngs=rngs)
        self.head = nnx.Linear(64, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(x.reshape(len(x), -1)))


@pytest.mark.slow
def test_an_nnx_model_starts_with_its_statistics_from_a_run_or_a_file(tmp_path):
    model = {"model.name": Normed}
    trained = run(tmp_path / "source", model).model()
    file = save(tmp_path / "w.npz", traverse_util.flatten_dict(nnx.to_pure_dict(trained), sep="."))
    for index, start in enumerate([tmp_path / "source", file]):
        with pytest.warns(UserWarning, match="changed nothing"):
            warm = run(tmp_path / str(index), model, {"model.start_from": start, "cohort.dropouts": 1.0, "seed": 1})
        assert_same_model(warm.model(), trained)


KERNEL = np.zeros((64, 10), np.float32)
BIAS = np.zeros(10, np.float32)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"head/kernel": KERNEL, "head/b": BIAS}, "It lacks head/bias.\nThe model has no head/b."),
        ({"head/kernel": KERNEL.T, "head/bias": BIAS}, "head/kernel ((10, 64), and the model (64, 10))"),
        ({"head/kernel": KERNEL, "head/bias": BIAS.astype(np.int8)}, "head/bias (int8, and the model float32)"),
        ({"head/kernel": KERNEL, "head/bias": np.full(10, 1e300)}, "not finite, in head/bias"),
        ({"head/kernel": KERNEL, "head/bias": BIAS, "head.bias": BIAS}, "two arrays have one path"),
        ({"params": np.array({"head": BIAS}, object)}, "allow_pickle=False"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, arrays, message):
    with pytest.raises(fj.UsageError) as refusal:
        run(tmp_path / "warm", {"model.start_from": save(tmp_path / "w.npz", arrays)})
    assert message in str(refusal.value)
    assert not (tmp_path / "warm").exists()


@pytest.mark.parametrize("content", [b"", b"no weights", b"\x81\xa1a\xa1b"])
@pytest.mark.parametrize("name", ["w.npz", "w.msgpack", "w.safetensors", "w.pkl"])
def test_a_file_of_something_else_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(fj.UsageError, match=name):
        run(tmp_path / "warm", {"model.start_from": tmp_path / name})


def test_what_has_no_model_to_give_is_refused(source, tmp_path):
    run(tmp_path / "local", "algorithm.name=local")
    refusals = {
        "does not exist": {"model.start_from": tmp_path / "nothing"},
        "is no run folder": {"model.start_from": tmp_path},
        "is a URL": {"model.start_from": "gs://bucket/run"},
        "has no global model": {"model.start_from": tmp_path / "local"},
    }
    for message, settings in refusals.items():
        with pytest.raises(fj.UsageError, match=message):
            run(tmp_path / "warm", settings)
    (source.path / "summary.json").unlink()
    with pytest.raises(fj.UsageError, match="has not ended"):
        run(tmp_path / "warm", {"model.start_from": source.path})


def visits(path, seed, age=50, wards="ab", outcomes=("ill", "well"), columns=("age", "ward")):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": rng.normal(age, age / 5, 120), "ward": rng.choice(list(wards), 120)})
    frame["weight"] = frame["age"]
    frame["y"] = np.where(frame["age"] > age, *outcomes) if outcomes else 3 * frame["age"]
    frame[[*columns, "y"]].to_csv(path, index=False)
    return {"data.path": path, "data.label": "y"}


@pytest.mark.parametrize("outcomes", [("ill", "well"), None])
def test_another_table_is_read_as_the_source_read_its_own(tmp_path, outcomes):
    source = run(tmp_path / "source", visits(tmp_path / "a.csv", 0, wards="abc", outcomes=outcomes))
    other = visits(tmp_path / "b.csv", 1, age=80, wards="bcd", outcomes=outcomes, columns=("ward", "age"))
    seen = []
    warm = run(tmp_path / "warm", other, STILL, {"model.start_from": source.path}, callbacks=[seen.append])
    rows = pd.read_csv(tmp_path / "b.csv")
    with pytest.warns(UserWarning, match="ward"):  # noqa: PT031
        inputs = source.inputs(rows)
        np.testing.assert_array_equal(warm.predict(rows), source.predict(rows))
    examples = [split.examples for split in seen[0].data.splits().values()]
    trained_on = np.concatenate([each["x"] for each in examples])
    order = np.argsort(trained_on[:, 0])
    np.testing.assert_allclose(trained_on[order], inputs[np.argsort(inputs[:, 0])], atol=1e-5)
    if outcomes is None:
        scale = source.encoding.target
        amounts = np.concatenate([each["y"] for each in examples])[order] * scale["deviation"] + scale["mean"]
        np.testing.assert_allclose(amounts.ravel(), np.sort(rows["y"]), rtol=1e-5)
    assert any("did not know ['d']" in note for note in warm.summary["notes"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"columns": ("weight", "ward")}, "other columns: only that run has ['age (numbers)']"),
        ({"outcomes": ("ill", "cured")}, "other classes: only that run has ['well'], and only this one ['cured']"),
        ({"outcomes": None}, "other classes"),
    ],
)
def test_other_columns_or_classes_are_refused(tmp_path, changes, message):
    source = run(tmp_path / "source", visits(tmp_path / "a.csv", 0))
    with pytest.raises(fj.UsageError) as refusal:
        run(tmp_path / "warm", visits(tmp_path / "b.csv", 1, **changes), {"model.start_from": source.path})
    assert message in str(refusal.value)


def sentences(animal):
    return [f"the {animal} sat", f"a zebra saw the {animal}"] * 20


def texts(animal: str = "cat"):
    return encode(Records(Words(sentences(animal), 6), Categories(np.arange(40) % 2, ("p", "q")), 40))


def test_other_text_is_read_with_the_sources_words(tmp_path):
    source = run(tmp_path / "source", {"data.name": texts, "model.name": "text"})
    other = {"data.name": texts, "data.animal": "yak", "model.name": "text", "partition.validation": 0.2}
    seen = []
    warm = run(tmp_path / "warm", other, STILL, {"model.start_from": source.path}, callbacks=[seen.append])
    assert_same_model(warm.model(), source.model())
    expected = np.unique(source.inputs(sentences("yak")), axis=0)
    np.testing.assert_array_equal(np.unique(seen[0].data.train.examples["x"], axis=0), expected)
    assert "did not know 1 of the words" in warm.summary["notes"][0]


def test_a_source_that_may_have_seen_the_test_rows_is_noted(tmp_path):
    table = visits(tmp_path / "a.csv", 0)
    start = {"model.start_from": run(tmp_path / "source", table).path}
    assert run(tmp_path / "same", table, start, "seed=1", "partition.split_seed=0").summary["notes"] == []
    assert "held out here" in run(tmp_path / "other", table, start, "seed=1").summary["notes"][0]


def test_a_warm_run_resumes_and_predicts_exactly_once_its_source_is_gone(tmp_path):
    source = run(tmp_path / "source", visits(tmp_path / "a.csv", 0))
    settings = visits(tmp_path / "b.csv", 1, age=80), {"model.start_from": source.path, "algorithm.name": "ditto"}
    unbroken = run(tmp_path / "unbroken", *settings, "rounds=4")
    run(tmp_path / "broken", *settings)
    rows = [{"age": 70, "ward": "a"}]
    expected = unbroken.probabilities(rows, client=1)
    shutil.rmtree(source.path)
    resumed = fj.resume(tmp_path / "broken", "rounds=4", quiet=True)
    assert_same_run(resumed.path, unbroken.path)
    pd.testing.assert_frame_equal(resumed.probabilities(rows, client=1), expected, check_exact=True)


def test_before_its_first_checkpoint_a_run_needs_its_source_unchanged(source, tmp_path):
    unbroken = run(tmp_path / "unbroken", {"model.start_from": source.path})
    killed = shutil.copytree(unbroken.path, tmp_path / "killed", ignore=shutil.ignore_patterns("checkpoints", "summ*"))
    moved = shutil.copytree(source.path, tmp_path / "moved")
    fj.resume(source.path, "rounds=3", quiet=True)
    assert "has changed since" in cli("resume", killed, status=2).stderr
    shutil.rmtree(source.path)
    assert "does not exist" in cli("resume", killed, status=2).stderr

    config = killed / "config.toml"
    text = config.read_text()
    config.write_text(text.replace(f'start_from = "{source.path}"', ""))
    assert "was edited: model.start_from" in cli("resume", killed, status=2).stderr
    config.write_text(text.replace(str(source.path), str(moved)))
    cli("resume", killed)
    assert_same_run(killed, unbroken.path)


@pytest.mark.slow
def test_every_run_of_a_study_starts_warm_and_a_misfit_is_refused_before_any(source, tmp_path):
    start = {"model.start_from": source.path}
    study = fj.compare(
        ["fedavg", "scaffold"],
        SMALL,
        start,
        "algorithm.server_learning_rate=0.0",
        seeds=2,
        out=tmp_path / "a",
        quiet=True,
    )
    runs = [each for own in study.runs.values() for each in own]
    assert len(runs) == 4
    for each in runs:
        assert_same_model(each.model(), source.model())
    with pytest.raises(fj.UsageError, match="does not fit"):
        fj.sweep(SMALL, start, vary={"model.name": ["linear", "mlp"]}, out=tmp_path / "b", quiet=True)
    assert not (tmp_path / "b").exists()


@pytest.mark.slow
def test_a_study_notices_a_source_that_changes_midway(source, tmp_path):
    def change(progress):
        (source.path / "model.msgpack").write_bytes(serialization.msgpack_serialize(jax.tree.map(np.negative, model)))

    model = source.model()
    settings = SMALL, {"model.start_from": source.path}
    with pytest.raises(fj.UsageError, match="has changed since the study began"):
        fj.sweep(*settings, vary={"cohort.size": [2, 3]}, out=tmp_path / "sweep", callbacks=[change], quiet=True)
    with pytest.raises(fj.UsageError, match="has changed since"):
        fj.resume(tmp_path / "sweep", quiet=True)


def test_a_private_run_says_that_its_start_is_outside_epsilon(source, tmp_path, drawn):
    with pytest.warns(UserWarning, match="NOT private: it started from a model that was trained on the same data"):
        same = run(tmp_path / "same", PRIVATE, {"model.start_from": source.path})
    assert same.summary["private"] is False
    assert "NOT private" in same.write_report().read_text()
    assert drawn
    assert not [chart for chart in drawn if "sent" in chart.title.lower()]

    with pytest.warns(UserWarning, match="NOT private"):
        run(tmp_path / "its_file", PRIVATE, {"model.start_from": source.path / "model.msgpack"})
    copy = shutil.copy(source.path / "model.msgpack", tmp_path)
    with pytest.warns(UserWarning, match="model.start_from .* is outside it"):
        unknown = run(tmp_path / "file", PRIVATE, {"model.start_from": copy})
    assert unknown.summary["private"] is True
    assert "is outside it" in unknown.summary["notes"][-1]
    assert "is outside it" in unknown.write_report().read_text()


def adapted(rngs):
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), nnx.LoRALinear(64, 10, lora_rank=2, rngs=rngs))


def test_adapters_that_the_source_lacks_start_afresh_and_frozen_arrays_do_not(tmp_path):
    base = {"layers/1/kernel": np.full((64, 10), 0.01, np.float32), "layers/1/bias": np.ones(10, np.float32)}
    keys = {"model.name": f"{__name__}:adapted", "model.trainable": "lora"}
    warm = run(tmp_path / "run", keys, {"model.start_from": save(tmp_path / "base.npz", base)})
    np.testing.assert_array_equal(warm.model()["layers"][1]["kernel"][...], base["layers/1/kernel"])
    assert "lacks layers/1/lora/lora_a, layers/1/lora/lora_b" in warm.summary["notes"][-1]
    del base["layers/1/bias"]
    with pytest.raises(fj.UsageError, match=r"It lacks layers/1/bias\."):
        run(tmp_path / "other", keys, {"model.start_from": save(tmp_path / "part.npz", base)})
