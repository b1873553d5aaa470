"""Fed+. Kundu et al., A Unified Approach to Robust Personalized Federated Learning, arXiv 2009.06303."""

from functools import partial
from typing import Literal, Unpack, get_args

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.personalisation._common.personal_models import Adaptation, remembering
from fedjax_lib.algorithms.personalisation._common.proximal import anchored, step_size, towards

Form = Literal["mean", "geometric_median", "coordinate_median"]


def closeness(form: Form, rho: fj.Scalar, residual: fj.PyTree) -> fj.PyTree:
    """`lam` for each leaf of a model that lies `residual` from the centre: a number, or one a coordinate."""
    if form == "mean":
        return jax.tree.map(lambda _: rho / (1 + rho), residual)
    norm = trees.safe_sqrt(trees.dot(residual, residual))
    distances = jax.tree.map(jnp.abs if form == "coordinate_median" else lambda _: norm, residual)
    return jax.tree.map(lambda distance: jnp.minimum(1, rho / (distance + 1e-6)), distances)


def smoothed_median(form: Form, rho: fj.Scalar, iterations: int) -> fj.Aggregator:
    """The minimiser of the replies' Huber distances, by reweighted means that start from the plain one."""

    def combine(stacked: fj.PyTree, weights: jax.Array) -> fj.PyTree:
        def mean(rows: jax.Array, lam: jax.Array) -> jax.Array:
            shares = jax.vmap(jnp.multiply)(weights, lam)
            return trees.safe_divide(jax.vmap(jnp.multiply)(shares, rows).sum(axis=0), shares.sum(axis=0))

        def reweigh(_: jax.Array, centre: fj.PyTree) -> fj.PyTree:
            lams = jax.vmap(lambda row: closeness(form, rho, trees.subtract(row, centre)))(stacked)
            return trees.cast_like(jax.tree.map(mean, stacked, lams), centre)

        start = trees.cast_like(jax.tree.map(lambda rows: mean(rows, jnp.ones_like(weights)), stacked), stacked)
        return jax.lax.fori_loop(0, iterations, jax.checkpoint(reweigh), start)

    return fj.Aggregator(form, combine)


@fj.tunable("learning_rate", alpha="log:0.001:1")
def fedplus(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    form: Form = "mean",
    alpha: fj.Scalar = 0.01,
    rho: fj.Scalar | None = None,
    median_iterations: int = 50,
    adaptation_steps: int = 20,
    adaptation_batch_size: int = 20,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Clients never restart from the server's model. They are pulled towards it, and less so the farther they are.

        anchor:  z_k = lam_k w + (1 - lam_k) w_k,  once a round
        local:   w_k <- (w_k - lr g(w_k) + lr alpha z_k) / (1 + lr alpha)
        server:  w solves  sum_S p_k lam_k (w_k - w) = 0

    All `w_k` start at the initial model.

    Travels: the model down; the difference of the client's own from it up.
    Clients keep: a personal model.
    Server holds: the model; for a median, also the round's replies one by one.
    Departures: the clients' rule follows IBM's library, which pulls once an epoch. We pull at every step, so the same
        `alpha` is stronger here.

    Args:
        form: "mean" is FedAvg+, with `lam = rho / (1 + rho)`. "geometric_median" is FedGeoMed+, with
            `lam = min(1, rho / ||w_k - w||)`. "coordinate_median" is FedCoMed+, with that for each coordinate.
        alpha: The pull's strength: 0 is local training.
        rho: By default 1000 for the mean, and 10 for the medians. Match it to the distances between clients'
            models, or between their coordinates: above them all, a median is the mean.
        median_iterations: The reweighted means by which the server finds a median.
        adaptation_steps: The steps that a client which has never trained takes from the global model, to predict.
        adaptation_batch_size: The examples of each of those steps.
    """
    checks.choice("form", form, get_args(Form))
    checks.number("alpha", alpha, at_least=0)
    checks.count("median_iterations", median_iterations)
    reach = (1000.0 if form == "mean" else 10.0) if rho is None else rho
    checks.number("rho", reach, above=0)
    if form != "mean":
        if options.get("aggregator") is not None:
            raise fj.UsageError(f"form={form!r} is an aggregator itself. Leave aggregator out, or use form='mean'.")
        options["aggregator"] = smoothed_median(form, reach, median_iterations)
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)

    def anchor(message: fj.Message, own: fj.PyTree) -> tuple[fj.PyTree, fj.Scalar]:
        lams = closeness(form, reach, trees.subtract(own, message["params"]))
        return jax.tree.map(towards, own, message["params"], lams), alpha

    algorithm = anchored(base, step_size(learning_rate, options), anchor).build("fedplus")
    return algorithm.varied(partial(remembering, Adaptation(adaptation_steps, adaptation_batch_size)))
