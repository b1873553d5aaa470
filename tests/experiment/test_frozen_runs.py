"""Runs that train only a part of their model."""

import shutil

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from commands import assert_same_run
from flax import nnx

import fedjax_lib as fj

SMALL = {"model.hidden": [7], "model.trainable": "head", "partition.clients": 4, "execution.devices": 1, "rounds": 2}
QUIET = {"output.report": False}
ROWS = np.random.default_rng(0).random((5, 8, 8, 1), np.float32)
pytestmark = pytest.mark.xdist_group("frozen_runs")


class Adapted(nnx.Module):
    def __init__(self, outputs, rngs):
        self.layer = nnx.LoRALinear(64, outputs, lora_rank=2, rngs=rngs)

    def __call__(self, x):
        return self.layer(x.reshape(len(x), -1))


def run(out, *settings, **options):
    return fj.run(SMALL | QUIET, *settings, out=out, quiet=True, **options)


def body(model):
    return model["params"]["Dense_0"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return run(tmp_path_factory.mktemp("source"), "seed=5", "model.trainable=none")


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["replicated", "sharded", "host"])
def test_a_warm_start_needs_its_source_only_to_begin(original, tmp_path, storage):
    source = shutil.copytree(original.path, tmp_path / "source")
    settings = {"algorithm.name": "ditto", "model.start_from": source, "execution.storage": storage}
    settings["execution.devices"] = 2 if storage == "sharded" else 1
    seen = []
    whole = run(tmp_path / "whole", settings, callbacks=[lambda at: seen.append(at.algorithm.global_model(at.state))])
    run(tmp_path / "broken", settings, "rounds=1")
    shutil.rmtree(source)
    resumed = fj.resume(tmp_path / "broken", "rounds=2", quiet=True)
    assert_same_run(resumed.path, whole.path)
    for model in (resumed.model(), resumed.model(1), *seen):
        chex.assert_trees_all_equal(jax.device_get(body(model)), body(original.model()))
    assert not np.array_equal(resumed.model()["params"]["head"]["kernel"], original.model()["params"]["head"]["kernel"])
    assert resumed.rows[0]["bytes_up"] == 4 * 4 * (7 * 10 + 10)
    saved = ocp.StandardCheckpointer().metadata(resumed.path / "checkpoints" / "2").item_metadata.tree
    assert not [name for name in saved if "Dense_0" in name]
    for client in (None, 1):
        logits = resumed.module.apply(resumed.model(client), resumed.inputs(ROWS))
        np.testing.assert_allclose(resumed.probabilities(ROWS, client), jax.nn.softmax(logits), atol=1e-5)


def test_other_frozen_weights_are_refused_by_name(original, tmp_path):
    warm = run(tmp_path / "warm", {"model.start_from": original.path})
    cold = run(tmp_path / "cold")
    (file,) = (warm.path / "frozen").iterdir()
    (other,) = (cold.path / "frozen").iterdir()
    other.replace(file)
    with pytest.raises(fj.UsageError, match=f"{file.name} holds other frozen weights"):
        fj.resume(warm.path, "rounds=3", quiet=True)
    file.unlink()
    with pytest.raises(fj.UsageError, match=f"{file.name} is missing"):
        fj.load(warm.path).model(0)
    assert sorted(path.name for path in (warm.path / "checkpoints").iterdir()) == ["2"]
    fj.resume(cold.path, "rounds=3", quiet=True)  # Its seed makes them again.
    assert other.is_file()


def test_the_best_model_is_whole(original, tmp_path):
    keys = {"partition.validation": 0.2, "stopping.patience": 2, "algorithm.learning_rate": 0.0, "rounds": 4}
    stopped = run(tmp_path, keys, {"model.start_from": original.path})
    assert stopped.summary["best_round"] == 1
    chex.assert_trees_all_equal(stopped.model(), original.model())


@pytest.mark.slow
@pytest.mark.parametrize("is_warm", [False, True])
def test_seeds_in_one_program_equal_runs_alone(original, tmp_path, monkeypatch, is_warm):
    settings = {"partition.validation": 100, "partition.name": "iid", "output.members": True}
    settings |= {"model.start_from": original.path} if is_warm else {}
    alone = run(tmp_path / "alone", settings, "seed=1")
    monkeypatch.delattr("fedjax_lib.experiment.running.executors.SingleExecutor")
    monkeypatch.setattr(fj.Study, "write_report", lambda *_: None)
    study = fj.sweep(SMALL, settings, seeds=2, out=tmp_path / "sweep", quiet=True)
    ((first, second),) = study.runs.values()
    chex.assert_trees_all_equal(body(second.model()), body(alone.model()))
    chex.assert_trees_all_close(second.model(), alone.model(), atol=1e-5)
    assert np.array_equal(body(first.model())["kernel"], body(second.model())["kernel"]) == is_warm
    assert second.members["client"].tolist() == alone.members["client"].tolist()
    np.testing.assert_allclose(second.members["train_loss"], alone.members["train_loss"], rtol=1e-4)


def head_after_all(task):
    """Its second stage freezes what the first has learned, which no seed gives again."""
    stages = fj.Stage(fj.averaging(task).build("all"), 1), fj.Stage(fj.averaging(fj.freeze(task, "head")).build("head"))
    return fj.staged("head_after_all", stages)


@pytest.mark.slow
def test_a_stage_may_freeze_what_was_learned(tmp_path):
    settings = {"algorithm.name": head_after_all, "model.trainable": None}
    whole = run(tmp_path / "whole", settings, "rounds=3")
    run(tmp_path / "broken", settings)
    resumed = fj.resume(tmp_path / "broken", "rounds=3", quiet=True)
    assert_same_run(resumed.path, whole.path)
    chex.assert_trees_all_equal(jax.device_get(resumed.model(0)), whole.model())


@pytest.mark.slow
def test_every_architecture_is_frozen(tmp_path):
    settings = {"algorithm.name": "feddf", "algorithm.distillation_steps": 2, "rounds": 1}
    settings["algorithm.architectures"] = [{"bits": 8}, {"name": Adapted, "trainable": "lora"}]
    states = []
    done = run(tmp_path, settings, callbacks=[lambda at: states.append(at.state)])
    assert {name[:2] for name in states[0].frozen} == {"0/", "1/"}
    chex.assert_trees_all_equal(body(done.model().each[0])["kernel"], states[0].frozen["0/params/Dense_0/kernel"])
    assert done.predict(ROWS, client=1).shape == (5,)


def test_an_nnx_run_starts_from_another(tmp_path):
    settings = {"model.name": Adapted, "model.trainable": "lora", "partition.clients": 4, "execution.devices": 1}
    first = fj.run(settings, QUIET, "rounds=1", "seed=3", out=tmp_path / "first", quiet=True)
    still = {"model.start_from": first.path, "algorithm.learning_rate": 0.0, "rounds": 1}
    second = fj.run(settings, QUIET, still, out=tmp_path / "second", quiet=True)
    np.testing.assert_array_equal(second.probabilities(ROWS), first.probabilities(ROWS))


@pytest.mark.parametrize("part", ["haed", "lora", "last:9", "last:0", "head,haed", "[]"])
def test_a_part_that_does_not_fit_is_named(tmp_path, part):
    with pytest.raises(fj.UsageError, match=r"^model\.trainable"):
        run(tmp_path / "run", f"model.trainable={part}")
    assert not (tmp_path / "run").exists()
