"""FedNova. Wang et al., Tackling the Objective Inconsistency Problem, arXiv 2007.07481."""

from typing import Unpack

import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees


@fj.tunable("learning_rate")
def fednova(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    mu: fj.Scalar = 0.0,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Divides each client's change by its amount of work, so that clients with more steps do not pull harder.

        w <- w + tau sum_k p_k (w_k - w) / a_k,   tau = sum_k p_k a_k

    `a_k` is the total weight of the gradients in the client's change: its number of steps under plain SGD, more with
    momentum, and less with `mu`. Clients upload the quotient, so that is what an aggregator sees.

    Travels: the model down; its change divided by the client's work `a_k`, and one number, up.
    Clients keep: nothing.
    Server holds: the model.
    Departures: with `mu`, `tau` is the mean number of steps, as in the authors' code. `mu` together with momentum is
        refused.

    Args:
        mu: The strength of FedProx's pull towards the global model. It excludes momentum.
    """
    checks.number("mu", mu, at_least=0)
    pull = [] if checks.is_exactly(mu, 0) else [fj.proximal(mu)]
    base = fj.averaging(task, learning_rate, *pull, weighting=weighting, **options)
    momentum = options.get("momentum", 0.0)
    decay = options.get("learning_rate_decay", 1.0)
    if options.get("optimizer", "sgd") != "sgd":
        raise fj.UsageError("optimizer must be 'sgd': FedNova knows the weight of each gradient only for SGD.")
    if not checks.is_traced((mu, momentum)) and mu > 0 and momentum > 0:
        raise fj.UsageError(f"mu={mu} excludes momentum={momentum}: FedNova defines one at a time. Set either to 0.")

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.local_init(message, client).with_scratch(work=jnp.zeros(()), velocity=jnp.zeros(()))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        # `a_k` is how far the same solver gets on a gradient of 1. The closed forms are 0/0 at mu = 0.
        work = local.scratch["work"]
        gradient = 1 - fj.rate_at(learning_rate, decay, local.round) * mu * work
        velocity = momentum * local.scratch["velocity"] + gradient
        work += gradient + momentum * velocity if options.get("nesterov") else velocity
        return base.step(local, batch).with_scratch(work=work, velocity=velocity)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        work = local.scratch["work"]
        quotient = trees.scale(reply.delta, trees.safe_divide(1, work))
        return reply.replace(delta=quotient, auxiliary=jnp.where(mu > 0, local.steps, work)), memory

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        delta = trees.scale(inbox.combined.delta, inbox.combined.auxiliary)
        return base.server_update(state, inbox.with_combined(delta=delta))

    return base.extend(
        uploads=(fj.Role.AUXILIARY,), local_init=local_init, step=step, reply=reply, server_update=server_update
    ).build("fednova")
