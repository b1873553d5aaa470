"""AFL. Mohri et al., Agnostic Federated Learning, arXiv 1902.00146."""

from typing import Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks
from fedjax_lib.algorithms.fairness._common.losses import LocalWork, loss_before_training, working
from fedjax_lib.algorithms.fairness._common.minimax import Iterate, project, with_running_mean
from fedjax_lib.algorithms.fairness._common.weighting import steered, stretched, to_population, weighing_clients
from fedjax_lib.core.base.indexing import add_at


@fj.tunable("learning_rate")
def afl(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    lam_learning_rate: fj.Scalar = 0.1,
    local_work: LocalWork = "full_gradient",
    publish: Iterate = "mean",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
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
    base = steered(with_running_mean(working(fj.averaging(task, learning_rate, **options), local_work), publish))

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        if local_work == "full_gradient":  # That pass was at `w`, and has the loss already.
            return reply.replace(statistics=local.mean_loss), memory
        model = task.join(fj.Model.of(local.received))
        return reply.replace(statistics=loss_before_training(task, model, client)), memory

    def play(round: fj.Round, state: fj.State) -> fj.State:
        lam = state.server["lam"]
        inbox = weighing_clients(round, lam).exchange(state)
        scale = to_population(inbox)
        lam = add_at(lam, inbox.repliers, lam_learning_rate * scale * inbox.rows.statistics)
        state = round.update(state, stretched(inbox, scale * inbox.weights.sum()))
        return state.with_server(lam=project(lam, _trains(round.cohort.data)))

    return base.extend(
        server_state={"lam": lambda setup: _trains(setup.data) / setup.data.population},
        channel=base.channel.keeping(lambda reply, _: fj.Reply(statistics=reply.statistics)),
        reply=reply,
        play=play,
    ).build("afl")


def _trains(data: fj.FederatedData) -> jax.Array:
    return (jnp.arange(data.num_clients) < data.participants) & (data.train.sizes > 0)
