"""Per-FedAvg. Fallah et al., Personalized Federated Learning: A Meta-Learning Approach, arXiv 2002.07948."""

from functools import partial
from typing import Literal, Unpack, get_args

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.personalisation._common.personal_models import Adaptation, adapting
from fedjax_lib.core.step.views import prepared, stored

Variant = Literal["first_order", "exact", "hessian_free"]
_INNER = 0
_CURVATURE = 1


@fj.tunable("learning_rate", "alpha")
def per_fedavg(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    alpha: fj.Scalar = 0.01,
    variant: Variant = "first_order",
    delta: fj.Scalar = 1e-3,
    adaptation_steps: int = 1,
    adaptation_batch_size: int = 20,
    weighting: fj.Weighting = "uniform",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """FedAvg on the loss after one step of adaptation, so that the global model is a good place to start from.

        objective:  F_k(v - alpha grad F_k(v))
        local:      q = g2(v - alpha g1(v));   v <- v - lr (q - alpha H3(v) q)

    `g2` is taken on the round's batches, and `g1` and the Hessian `H3` on batches that are drawn independently. Under
    `algorithm.step`, one batch serves for all three. Each client, new or not, predicts after a step of size `alpha`
    from the global model, on its training examples.

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model.
    Departures: none known. A client adapts on its training examples, where the baseline in pFedMe's code uses test
        batches.

    Args:
        alpha: The size of the adapting step. 0 is FedAvg.
        variant: "first_order" leaves the Hessian out, "exact" multiplies by it, and "hessian_free" takes a
            central difference of gradients.
        delta: That difference is between `v + delta q` and `v - delta q`.
        adaptation_steps: The steps that a client takes before it predicts.
        adaptation_batch_size: The examples of each of those steps.
    """
    checks.number("alpha", alpha, at_least=0)
    checks.choice("variant", variant, get_args(Variant))
    checks.number("delta", delta, above=0)
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)
    if variant == "hessian_free" and jnp.dtype(task.compute_dtype or "float32").itemsize < 4:
        raise fj.UsageError("variant='hessian_free' takes a difference that 16-bit floats round away. Use 'exact'.")

    def gradient_at(params: fj.PyTree, local: fj.Local, batch: fj.Batch, draw: int) -> fj.PyTree:
        aside = local.replace(params=params, key=fj.derive(local.key, fj.Purpose.PERSONAL, draw))
        return base.solver.gradient(aside, batch)[1]

    def hessian_times(vector: fj.PyTree, local: fj.Local, batch: fj.Batch) -> fj.PyTree:
        def gradient(params: fj.PyTree) -> fj.PyTree:
            return gradient_at(params, local, batch, _CURVATURE)

        if variant == "exact":
            return jax.jvp(gradient, (local.params,), (vector,))[1]
        with jax.default_matmul_precision("highest"):  # An accelerator's default would round their difference away.
            ahead, behind = (gradient(trees.add(local.params, vector, length)) for length in (delta, -delta))
        return trees.scale(trees.subtract(ahead, behind), 1 / (2 * delta))

    def meta_step(local: fj.Local, batch: fj.Batch, inner: fj.Batch, curvature: fj.Batch) -> fj.Local:
        adapted = trees.add(local.params, gradient_at(local.params, local, inner, _INNER), -alpha)
        counted, gradient = base.solver.gradient(local.replace(params=adapted), batch)
        if variant != "first_order":
            gradient = trees.add(gradient, hessian_times(gradient, local, curvature), -alpha)
        return base.solver.descend(counted.replace(params=local.params), gradient)

    def train(local: fj.Local, client: fj.Client) -> fj.Local:
        def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
            keys = (fj.derive(client.key, fj.Purpose.SHUFFLING, draw, local.steps) for draw in (_INNER, _CURVATURE))
            return meta_step(local, batch, *(_draw_batch(client, key) for key in keys))

        return client.train(step, local)

    def adapt(local: fj.Local, batch: fj.Batch) -> fj.Local:
        local, gradient = base.solver.gradient(local, batch)
        return local.replace(params=trees.add(local.params, gradient, -alpha))

    method = base.extend(step=lambda local, batch: meta_step(local, batch, batch, batch), train=train)
    adaptation = Adaptation(adaptation_steps, adaptation_batch_size, adapt)
    return method.build("per_fedavg").varied(partial(adapting, adaptation))


def _draw_batch(client: fj.Client, key: fj.Key) -> fj.Batch:
    """A batch of the round's size, drawn without replacement from all of the client's training examples."""
    places = jnp.arange(client.work.rows(client.data.train))
    real = places < client.size
    positions = fj.permute(key, jnp.where(real, places, 0), client.size)
    return {**prepared(client, stored(client, positions)), "mask": real}
