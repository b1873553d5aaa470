"""q-FFL. Li et al., Fair Resource Allocation in Federated Learning, arXiv 1905.10497."""

from typing import Unpack

import jax.numpy as jnp
import optax

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.fairness._common.losses import LocalWork, ask_losses, tilted, working
from fedjax_lib.algorithms.fairness._common.weighting import by_client, steered, stretched, weighing_clients

_LEAST_LOSS = 1e-10


@fj.tunable("learning_rate")
def qffl(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    q: fj.Scalar = 1.0,
    local_work: LocalWork = "steps",
    weighting: fj.Weighting = "uniform",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Weighs each client by a power of its loss, to minimise the mean of `F_k^(q+1) / (q+1)`.

        u_k = (w - w_k) / lr;   h_k = q F_k^(q-1) ||u_k||^2 + F_k^q / lr;   w <- w - sum_S F_k^q u_k / sum_S h_k

    `F_k` is the loss before local training. A client whose loss is below zero is rejected. The paper lets sizes
    count by sampling with `samplers.by_size()`; under uniform sampling, weighting by "examples" does that. Many
    local steps enlarge `u_k`, and so shorten the server's step.

    Travels: the model down; the client's loss up, and then its change and one more number.
    Clients keep: nothing.
    Server holds: the model.
    Departures: the losses travel before training, in an exchange of their own, so that the server can sum the changes
        as they arrive. The step is the paper's.

    Args:
        q: 0 is FedAvg, and a large `q` approaches the minimax solution.
        local_work: The cohort's "steps" make q-FedAvg. One step along the "full_gradient" makes q-FedSGD.
    """
    checks.number("q", q, at_least=0)
    base = steered(working(fj.averaging(task, learning_rate, weighting=weighting, **options), local_work))
    if isinstance(options.get("optimizer"), optax.GradientTransformation):
        raise fj.UsageError("optimizer hides its step size, which q-FFL needs. Pass a function, as in optax.adam.")

    def play(round: fj.Round, state: fj.State) -> fj.State:
        asked = ask_losses(round, state, lambda loss: jnp.log(loss + _LEAST_LOSS))
        log_losses = asked.rows.statistics
        shares, _ = tilted(asked.weights, q * log_losses)
        factors = by_client(asked, shares * jnp.exp(-log_losses))
        has_loss = by_client(asked, asked.usable)

        def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
            reply, memory = round.method.reply(local, client)
            factor, usable = trees.take((factors, has_loss), client.id)
            curvature = jnp.where(usable, factor * trees.dot(reply.delta, reply.delta), jnp.nan)
            return reply.replace(statistics=curvature), memory

        # Divided through by sum_S F_k^q / lr, the paper's step is the weighted mean of the changes, shortened.
        inbox = weighing_clients(round, by_client(asked, shares)).extend(reply=reply).exchange(state)
        rate = fj.rate_at(learning_rate, options.get("learning_rate_decay", 1.0), state.round)
        shortening = 1 + q * trees.safe_divide(inbox.combined.statistics, rate * inbox.weights.sum())
        return round.update(state, stretched(inbox, 1 / shortening))

    return base.extend(play=play).build("qffl")
