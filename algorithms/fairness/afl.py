"""AFL. Mohri et al., Agnostic Federated Learning, arXiv 1902.00146."""

from typing import Unpack

import jax
import jax.numpy as jnp

from fedjax_lib.algorithms.fairness._common.losses import LocalWork, loss_before_training, working
from fedjax_lib.algorithms.fairness._common.minimax import Iterate, project, with_running_mean
from fedjax_lib.algorithms.fairness._common.weighting import steered, stretched, to_population, weighing_clients
from fedjax_lib.core.base import checks
from fedjax_lib.core.base.indexing import add_at
from fedjax_lib.core.base.state import Model, State
from fedjax_lib.core.base.types import Rate, Scalar
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.context import Round
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.step.solver import Local
from fedjax_lib.core.tasks.task import Task


@tunable("learning_rate")
def afl(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    lam_learning_rate: Scalar = 0.1,
    local_work: LocalWork = "full_gradient",
    publish: Iterate = "mean",
    **options: Unpack[Options],
) -> Algorithm:
    """Minimises the loss of the worst mixture of clients, while the mixture's weights `lam` climb that loss.

        w <- w - lr sum_k lam_k grad F_k(w);   lam <- project(lam + lam_lr F(w))

    `lam` is `state.server["lam"]`. It starts uniform, over the clients that have examples.

    Travels: the model down; its change and the client's loss up.
    Clients keep: nothing.
    Server holds: the model, its running mean, and a weight for each client.
    Departures: the paper has everyone take part. Of a smaller cohort, the gradients and losses are scaled by `K / m`,
        which presumes uniform sampling.

    Args:
        lam_learning_rate: The step size of `lam`. At 0 this is FedSGD with uniform weights.
        local_work: One step along the "full_gradient", as in the paper, or the cohort's "steps".
        publish: The global model is the running "mean" of the iterates, which oscillate, or the "last" of them.
    """
    checks.number("lam_learning_rate", lam_learning_rate, at_least=0)
    base = steered(with_running_mean(working(averaging(task, learning_rate, **options), local_work), publish))

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        reply, memory = base.reply(local, client)
        if local_work == "full_gradient":  # That pass was at `w`, and has the loss already.
            return reply.replace(statistics=local.mean_loss), memory
        model = task.join(Model.of(local.received))
        return reply.replace(statistics=loss_before_training(task, model, client)), memory

    def play(round: Round, state: State) -> State:
        lam = state.server["lam"]
        inbox = weighing_clients(round, lam).exchange(state)
        scale = to_population(inbox)
        lam = add_at(lam, inbox.repliers, lam_learning_rate * scale * inbox.rows.statistics)
        state = round.update(state, stretched(inbox, scale * inbox.weights.sum()))
        return state.with_server(lam=project(lam, _trains(round.cohort.data)))

    return base.extend(
        server_state={"lam": lambda setup: _trains(setup.data) / setup.data.population},
        channel=base.channel.keeping(lambda reply, _: Reply(statistics=reply.statistics)),
        reply=reply,
        play=play,
    ).build("afl")


def _trains(data: FederatedData) -> jax.Array:
    return (jnp.arange(data.num_clients) < data.participants) & (data.train.sizes > 0)
