"""Frozen weights exist once, and are never changed, sent, noised, stacked or kept. The battery tries every method."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from problems import KEY, Awkward, assert_close, distance, labelled_clients, learned, play

import fedjax_lib as fj
from fedjax_lib import algorithms, compression, datasets, models, privacy
from fedjax_lib.core.tasks.mixed import Models

DATA = datasets.from_clients(labelled_clients((9, 4, 14, 6), shape=(37,)), test=labelled_clients((3,) * 4, 1, (37,)))
BACKBONE = (37, 53)


class Adapted(nnx.Module):
    def __init__(self, dtype=jnp.float32):
        self.body = nnx.LoRALinear(*BACKBONE, lora_rank=2, param_dtype=dtype, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(53, rngs=nnx.Rngs(1))
        self.out = nnx.LoRALinear(53, 3, lora_rank=2, rngs=nnx.Rngs(2))

    def __call__(self, x):
        return self.out(nnx.tanh(self.norm(self.body(x))))


MODULE = Adapted()
LORA = fj.freeze(fj.classification(MODULE), "lora")
ADAPTER_BYTES = 4 * 2 * (37 + 53 + 53 + 3)


def simulated(algorithm, state=None, data=DATA, **options):
    state = algorithm.init(KEY, data) if state is None else state
    return fj.simulate(algorithm, state, data, rounds=2, key=KEY, batch_size=4, **{"devices": 1, **options})


@pytest.mark.parametrize("data", [DATA, fj.shard(DATA), fj.on_host(DATA)])
def test_only_the_adapters_travel_or_are_kept_and_the_model_is_whole(data):
    algorithm = algorithms.ditto(LORA, weight_decay=0.1)
    state, history = simulated(algorithm, data=data, devices=2, eval_every=2)
    assert history["bytes_up"].tolist() == history["bytes_down"].tolist() == [4 * ADAPTER_BYTES] * 2
    assert BACKBONE not in [leaf.shape[-2:] for leaf in jax.tree.leaves(learned(state)) if hasattr(leaf, "shape")]

    module = nnx.clone(MODULE)
    nnx.update(module, algorithm.global_model(state))
    chex.assert_trees_all_equal(nnx.state(module, nnx.Not(nnx.LoRAParam)), nnx.state(MODULE, nnx.Not(nnx.LoRAParam)))
    assert np.abs(module.body.lora.lora_b[...]).max() > 1e-3
    module.eval()
    test = DATA.test.examples
    assert_close(np.mean(module(test["x"]).argmax(axis=1) == test["y"]), history["global_accuracy"][-1])


def test_it_trains_as_a_model_that_has_the_rest_as_constants():
    module = models.MLP(3, hidden=(5,))
    whole = fj.classification(module)
    start = whole.init(jax.random.key(7), DATA.sample())

    def loss(head, batch, key):
        return whole.loss({"params": {**start["params"], "head": head}}, batch, key).losses

    head_only = algorithms.fedavg(fj.Task(lambda key, batch: start["params"]["head"], loss), momentum=0.5)
    frozen = algorithms.fedavg(fj.freeze(whole, "head"), momentum=0.5)
    state, _ = simulated(frozen, frozen.init(KEY, DATA, params=start))
    assert_close(frozen.global_model(state)["params"], {**start["params"], "head": simulated(head_only)[0].params})


@pytest.mark.parametrize("uplink", [privacy.central(noise_multiplier=1.0), compression.quantise()])
def test_no_uplink_touches_it_and_its_type_stays(uplink):
    algorithm = algorithms.fedadam(fj.freeze(fj.classification(Adapted(jnp.bfloat16)), "lora"), uplink=[uplink])
    kernel = algorithm.global_model(simulated(algorithm)[0])["body"]["kernel"][...]
    chex.assert_trees_all_equal(kernel, Adapted(jnp.bfloat16).body.kernel[...], strict=True)


@pytest.mark.parametrize("path", ["cpu", "accelerator"])
def test_it_is_one_argument_of_the_program_and_no_constant_stack_or_result(path, monkeypatch):
    monkeypatch.setenv("FEDJAX_LIB_CODE_PATH", path)
    algorithm = algorithms.ditto(LORA)
    state = algorithm.init(KEY, DATA)
    text = jax.jit(lambda state: learned(simulated(algorithm, state, chunk_width=4)[0])).lower(state).as_text()
    assert "tensor<37x53xf32>" in text
    assert "x37x53xf32>" not in text
    assert not [line for line in text.splitlines() if "constant" in line and "37x53" in line]
    after, _ = simulated(algorithm, state, donate=True)
    assert all(after.frozen[name] is array and not array.is_deleted() for name, array in state.frozen.items())


@pytest.mark.parametrize(("module", "trainable"), [(Awkward(), "head"), (Adapted(), "out")])
def test_a_frozen_batch_norm_trains_as_it_predicts(module, trainable):
    task = fj.freeze(fj.classification(module), trainable)
    model = task.init(KEY, DATA.sample())
    batch = {**DATA.train.client(0), "mask": np.ones(9, bool)}
    trained, predicted = (np.abs(x) for x in (task.forward(model, batch, KEY).features, task.features(model, batch)))
    kept = trained > 0  # Dropout drops the others, and scales these.
    assert_close(trained[kept] / trained[kept].sum(), predicted[kept] / predicted[kept].sum())


def test_the_untrained_state_of_a_trainable_layer_goes_on():
    algorithm = algorithms.fedavg(fj.freeze(fj.classification(Awkward()), ["batch_norm", "head"]))
    start = algorithm.init(KEY, DATA)
    assert set(start.frozen) == {"params/Dense_0/kernel", "model_state/counters/calls"}
    assert distance(simulated(algorithm, start)[0].model_state, start.model_state) > 0.01


def test_each_architecture_has_its_own():
    tasks = [
        fj.freeze(fj.classification(nn.Sequential([nn.Dense(5), f, nn.Dense(3)])), "head") for f in (nn.relu, nn.tanh)
    ]
    algorithm = algorithms.feddf(tasks, pool="noise", distillation_steps=2)
    given = [task.init(key, DATA.sample()) for task, key in zip(tasks, jax.random.split(KEY), strict=True)]
    state, _ = simulated(algorithm, algorithm.init(KEY, DATA, params=Models(tuple(given))))
    bodies = [model["params"]["layers_0"]["kernel"] for model in algorithm.global_model(state).each]
    chex.assert_trees_all_equal(bodies, [model["params"]["layers_0"]["kernel"].value for model in given])


def test_the_pure_functions_carry_it():
    algorithm = fj.finetuned(algorithms.fedavg(LORA))
    state = algorithm.init(KEY, DATA)
    local = jax.jit(algorithm.step)(algorithm.local_init(state, 0, KEY), DATA.train.client(0))
    assert_close(local.params, play(algorithm, DATA, [[0]]).params)
    halves = fj.halves(algorithm, DATA.train.client(0), DATA.train.sizes)
    cohort = halves.cohort([0], KEY)
    assert_close(
        halves.server(state, cohort, [halves.client(state, cohort, 0, DATA.train.client(0))]).params, local.params
    )
    assert np.isfinite(fj.evaluate(algorithm, state, DATA, key=KEY)["personal_loss_mean"])


def test_a_start_from_trained_adapters_keeps_the_backbone():
    algorithm = algorithms.fedavg(LORA)
    trained, _ = simulated(algorithm)
    again = algorithm.init(KEY, DATA, params=trained.params)
    chex.assert_trees_all_equal(algorithm.global_model(again), algorithm.global_model(trained))


def test_mistakes_are_named():
    plain = fj.classification(models.MLP(3))
    for task, message in [
        (fj.freeze(plain, "lora"), "nothing to train"),
        (fj.freeze(plain, "haed"), "matches nothing"),
    ]:
        with pytest.raises(fj.UsageError, match=message):
            algorithms.fedavg(task).init(KEY, DATA)
    state = algorithms.fedavg(LORA).init(KEY, DATA)
    with pytest.raises(fj.UsageError, match="global_model"):
        LORA.predict(LORA.layout.join(state.params, state.model_state), DATA.sample())


@pytest.mark.parametrize("name", ["fedbuff", "hierarchical", "digital_twin"])
def test_model_state_that_is_all_frozen_keeps_its_place(name):
    algorithm = getattr(algorithms, name)(LORA)
    data = datasets.from_clients(labelled_clients((4,) * 8, shape=(37,)))
    start = algorithm.init(KEY, data)
    after = jax.eval_shape(lambda start: simulated(algorithm, start, data)[0], start)
    assert jax.tree.structure(after) == jax.tree.structure(start)
