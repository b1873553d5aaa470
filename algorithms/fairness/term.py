"""TERM over clients. Li et al., Tilted Empirical Risk Minimization, arXiv 2007.01162."""

from typing import Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.fairness._common.losses import ask_losses, tilted
from fedjax_lib.algorithms.fairness._common.weighting import by_client, steered, stretched, weighing_clients

_LARGEST_EXPONENT = 60.0


@fj.tunable("learning_rate")
def term(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    tilt: fj.Scalar = 1.0,
    normaliser_rate: fj.Scalar = 1.0,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Weighs each client by the exponential of its loss, to minimise `R = log(sum_k p_k exp(tilt F_k)) / tilt`.

        Z <- (1 - rate) Z + rate sum_S p_k exp(tilt F_k(w));   w <- w + sum_S p_k exp(tilt F_k(w)) / Z (w_k - w)

    `F_k(w)` is the loss before local training, and the metric `tilted_loss` is `R` over the cohort. If clients are
    sampled by size, use uniform weighting. A positive tilt also amplifies a client that overstates its loss.

    Travels: the model down; the client's loss up, and then its change.
    Clients keep: nothing.
    Server holds: the model and the normaliser `Z`.
    Departures: the tilt is over clients' losses, and by default its weights are a softmax over the cohort, as in the
        TERM baseline of Ditto's code.

    Args:
        tilt: 0 is FedAvg. A positive tilt stresses the worst clients, and a negative one suppresses outliers.
        normaliser_rate: At 1 the weights are a softmax over the cohort. Below 1, `Z` is a running mean, as in
            the paper's stochastic solver, so a cohort of badly served clients takes a longer step.
    """
    checks.number("tilt", tilt)
    checks.number("normaliser_rate", normaliser_rate, above=0, at_most=1)

    def play(round: fj.Round, state: fj.State) -> fj.State:
        asked = ask_losses(round, state)
        losses = asked.rows.statistics
        mean = trees.safe_divide(jnp.matmul(asked.weights, losses, precision="highest"), asked.weights.sum())
        shares, excess = tilted(asked.weights, tilt * (losses - mean))
        round.record(tilted_loss=mean + trees.safe_divide(excess, tilt))
        inbox = weighing_clients(round, by_client(asked, shares)).exchange(state)

        now = tilt * mean + excess
        log_z = _log_running_mean(state.server["log_z"], now, jnp.where(state.server["started"], normaliser_rate, 1.0))
        return round.update(state, stretched(inbox, jnp.exp(now - log_z))).with_server(log_z=log_z, started=True)

    base = steered(fj.averaging(task, learning_rate, weighting=weighting, **options))
    server_state = {"log_z": lambda _: 0.0, "started": lambda _: False}
    return base.extend(server_state=server_state, metrics=("tilted_loss",), play=play).build("term")


def _log_running_mean(log_mean: jax.Array, log_value: jax.Array, rate: jax.Array) -> jax.Array:
    """`log((1 - rate) mean + rate value)`. At a rate of 1, `logsumexp` would drop the mean, and so the rate's slope."""
    highest = jax.lax.stop_gradient(jnp.where(rate < 1, jnp.maximum(log_mean, log_value), log_value))
    mean = jnp.exp(jnp.minimum(log_mean - highest, _LARGEST_EXPONENT))
    return highest + jnp.log((1 - rate) * mean + rate * jnp.exp(log_value - highest))
