"""TERM over clients. Li et al., Tilted Empirical Risk Minimization, arXiv 2007.01162."""

from typing import Unpack

import jax
import jax.numpy as jnp

from fedjax_lib.algorithms.fairness._common.losses import ask_losses, tilted
from fedjax_lib.algorithms.fairness._common.weighting import by_client, refuse_unsound, stretched, weighing_clients
from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Rate, Scalar
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.messages import Weighting
from fedjax_lib.core.exchange.roles import Role
from fedjax_lib.core.exchange.server_side import settle
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.method import Method
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.tasks.task import Task


@tunable("learning_rate")
def term(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    tilt: Scalar = 1.0,
    normaliser_rate: Scalar = 1.0,
    weighting: Weighting = "examples",
    **options: Unpack[Options],
) -> Algorithm:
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
    base = averaging(task, learning_rate, weighting=weighting, **options)
    refuse_unsound("term", options, "the losses that they report")

    def play(method: Method, state: State, cohort: Cohort) -> State:
        asked, losses = ask_losses(method, state, cohort)
        mean = trees.safe_divide(jnp.matmul(asked.weights, losses, precision="highest"), asked.weights.sum())
        shares, excess = tilted(asked.weights, tilt * (losses - mean))
        inbox = weighing_clients(method, by_client(asked, shares)).exchange(state, cohort)

        now, rate = tilt * mean + excess, jnp.where(state.server["started"], normaliser_rate, 1.0)
        log_z = jax.nn.logsumexp(jnp.stack([state.server["log_z"], now]), b=jnp.stack([1 - rate, rate]))
        proposed = method.server_update(state, stretched(inbox, jnp.exp(now - log_z)))
        metrics = {**proposed.metrics, "tilted_loss": mean + trees.safe_divide(excess, tilt)}
        return settle(state, proposed.with_server(log_z=log_z, started=True).replace(metrics=metrics), asked, inbox)

    return base.extend(
        server_state={"log_z": lambda _: 0.0, "started": lambda _: False},
        uploads=(Role.STATISTICS,),
        metrics=("tilted_loss",),
        play=play,
    ).build("term")
