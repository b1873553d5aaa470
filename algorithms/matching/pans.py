"""PANs. Li et al., Federated Learning with Position-Aware Neurons, arXiv 2203.14666."""

from typing import Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib.algorithms.matching._common import read_chain
from fedjax_lib.core.tasks.task import masked_mean
from fedjax_lib.models.position_aware import Encoding, PositionAware


@fj.tunable("learning_rate", amplitude="log:0.02:0.5")
def pans(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    encoding: Encoding = "multiplicative",
    amplitude: fj.Scalar = 0.05,
    periods: fj.Scalar = 1.0,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """FedAvg with position-aware neurons: a fixed wave over each hidden layer's units keeps them in their places.

    For the `J` units or channels of a hidden layer, after any normalisation and before the activation:

        s_j = amplitude sin(2 pi periods j / J)
        multiplicative:  z_j (1 + s_j)
        additive:        z_j + s_j

    The wave is neither trained nor sent, so the weights need it to predict: use `algorithm.task`. Any other method gets
    it from the task `models.PositionAware().added_to(task)`.

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model.
    Departures: the rule follows the authors' code. Putting the wave after a normalisation is our reading.

    Args:
        encoding: Whether the wave is "multiplicative" or "additive".
        amplitude: The wave's height; 0 is FedAvg. The authors use 0.05 to 0.15, or 0.15 to 0.5 if it is additive.
        periods: The wave's periods over one layer.
    """
    aware = PositionAware(encoding, amplitude, periods).added_to(task)
    return fj.averaging(aware, learning_rate, weighting=weighting, **options).build("pans")


def shuffle_error(task: fj.Task, model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> jax.Array:
    """How far the outputs move, in mean Euclidean distance, when every hidden layer's units are shuffled.

    Weights move with their units, and position encodings stay. So it is 0 for a plain network. The model must
    be a row of layers, without skip connections.
    """
    chain = read_chain(task, model, batch)
    keys = jax.random.split(key, len(chain.hidden))
    orders = [jax.random.permutation(key, layer.width) for key, layer in zip(keys, chain.hidden, strict=True)]
    with jax.default_matmul_precision("highest"):
        change = task.infer("predict", chain.pick(model, orders), batch) - task.infer("predict", model, batch)
    distances = jnp.linalg.norm(change.reshape(len(change), -1), axis=1)
    return masked_mean(distances, {"mask": batch.get("mask", jnp.ones(len(change), bool))})
