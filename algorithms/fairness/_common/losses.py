"""Clients' losses before they train, and the weights that grow with them."""

from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.fairness._common.cells import Grid, cell_sums
from fedjax_lib.algorithms.fairness._common.weighting import one_by_one

LocalWork = Literal["steps", "full_gradient"]


def loss_sums(task: fj.Task, model: fj.PyTree, client: fj.Client, grid: Grid) -> jax.Array:
    """The loss of `model` as evaluation computes it, summed over the client's training examples in each cell."""

    def losses(batch: fj.Batch) -> jax.Array:
        return task.scores(model, batch, client.key)["loss"].values * batch.get("example_weight", 1)

    return cell_sums(client, grid, losses)


def loss_before_training(task: fj.Task, model: fj.PyTree, client: fj.Client) -> jax.Array:
    """`F_k(w)`, on all of the client's training examples."""
    return trees.safe_divide(loss_sums(task, model, client, (1, 1)).sum(), client.size)


def ask_losses(round: fj.Round, state: fj.State, form: Callable[[jax.Array], jax.Array] = jnp.asarray) -> fj.Inbox:
    """The question to which each member answers `form(F_k(w))`, as its statistics.

    It comes before training, so that the server knows the weights and can sum the models as they arrive. The model's
    bytes count once, with the training.
    """
    model = round.method.global_model(state)

    def answer(_: fj.Message, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        return fj.Reply(statistics=form(loss_before_training(round.method.task, model, client))), {}

    return one_by_one(round).ask(state, answer)


def tilted(prior: jax.Array, exponents: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Shares in proportion to `prior * exp(exponents)`, and the logarithm of the exponentials' mean under `prior`."""
    counted = (prior > 0) | ~(prior > 0).any()
    highest = jax.lax.stop_gradient(jnp.max(exponents, where=counted, initial=-jnp.inf))
    weights = prior * jnp.exp(jnp.where(counted, exponents - highest, 0))
    mean = jnp.where(prior.sum() > 0, trees.safe_divide(weights.sum(), prior.sum()), 1)
    return trees.safe_divide(weights, weights.sum()), highest + jnp.log(mean)


def working(method: fj.Method, local_work: LocalWork) -> fj.Method:
    """`method` with the cohort's "steps", or with one step along each client's "full_gradient"."""
    checks.choice("local_work", local_work, get_args(LocalWork))
    return method if local_work == "steps" else method.extend(train=method.solver.full_step)
