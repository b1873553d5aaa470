"""FedDyn. Acar et al., Federated Learning Based on Dynamic Regularization, arXiv 2111.04263."""

from typing import Literal, Unpack

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Rate, Scalar
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Reply, Weighting
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.hooks import Message, Setup, zero_params
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.step.solver import Local, Objective
from fedjax_lib.core.tasks.task import Task


@tunable("learning_rate", alpha="log:0.001:1")
def feddyn(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    alpha: Scalar = 0.01,
    scale_alpha: bool = False,
    publish: Literal["server", "cohort_mean"] = "server",
    weighting: Weighting = "uniform",
    **options: Unpack[Options],
) -> Algorithm:
    """A regulariser that moves with each client's history, so that local optima agree with the global one.

        local objective:  F_k(v) + alpha / 2 ||v - w + r_k||^2
        client:           r_k <- r_k + (w_k - w)
        server:           r <- r + (1/K) sum_S (w_k - w);   w <- mean_S w_k + r

    This is the paper's rule with `r_k = -q_k / alpha` and `r = -h / alpha`, which never divides by alpha. `K` counts
    the clients that have examples.

    Travels: the model down; its change up.
    Clients keep: a drift `r_k`, of the model's size.
    Server holds: the model and a drift `r`.
    Departures: none. The authors' code differs in `scale_alpha=True`, `publish="cohort_mean"`, and clipping at about
        `clip_norm=10`, which CNNs need.

    Args:
        alpha: The regulariser's strength.
        scale_alpha: Divides alpha by each client's size relative to the mean, which targets the loss
            weighted by examples.
        publish: The global model that is scored: the "server" model `w`, which overshoots, or the
            "cohort_mean" of the last returned models.
    """
    checks.number("alpha", alpha, above=0)
    checks.choice("publish", publish, ("server", "cohort_mean"))

    def regulariser(objective: Objective) -> jax.Array:
        local = objective.local
        distance = trees.add(trees.subtract(objective.params, local.received["params"]), local.memory["drift"])
        return alpha * local.received.get("alpha_scale", 1) / 2 * trees.dot(distance, distance)

    base = averaging(task, learning_rate, regulariser, weighting=weighting, **options)

    def alpha_scales(setup: Setup) -> jax.Array:
        return setup.data.train.num_examples / setup.data.population / jnp.maximum(setup.data.train.sizes, 1)

    def send_scale(state: State, client: Client) -> Message:
        return {**base.send(state, client), "alpha_scale": state.server["alpha_scales"][client.id]}

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        reply, memory = base.reply(local, client)
        return reply, {**memory, "drift": trees.add(memory["drift"], reply.delta)}

    def server_update(state: State, inbox: Inbox) -> State:
        drift = trees.add(state.server["drift"], inbox.combined.delta, inbox.share)
        combined = inbox.combined.replace(delta=trees.add(inbox.combined.delta, drift))
        return base.server_update(state, inbox.replace(combined=combined)).with_server(drift=drift)

    def cohort_mean(state: State) -> PyTree:
        return base.global_model(state.replace(params=trees.subtract(state.params, state.server["drift"])))

    scaled = base.extend(server_state={"alpha_scales": alpha_scales}, send=send_scale) if scale_alpha else base
    return scaled.extend(
        server_state={"drift": zero_params},
        client_state={"drift": zero_params},
        reply=reply,
        server_update=server_update,
        global_model=base.global_model if publish == "server" else cohort_mean,
    ).build("feddyn")
