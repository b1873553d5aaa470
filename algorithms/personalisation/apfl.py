"""APFL. Deng et al., Adaptive Personalized Federated Learning, arXiv 2003.13461."""

from functools import partial
from typing import Unpack

import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.personalisation._common.personal_models import Adaptation, remembering
from fedjax_lib.algorithms.personalisation._common.proximal import step_size, towards


@fj.tunable("learning_rate", alpha="linear:0:1")
def apfl(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    alpha: fj.Scalar = 0.5,
    alpha_learning_rate: fj.Rate | None = None,
    adaptation_steps: int = 20,
    adaptation_batch_size: int = 20,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """FedAvg, while each client predicts with a learned mixture of the global model and one of its own.

        q = g(a_k v_k + (1 - a_k) u),  where u is the client's copy of the global model
        u <- u - lr g(u);   v_k <- v_k - lr a_k q;   a_k <- clip(a_k - alpha_lr <v_k - u, q>, 0, 1)

    All three move from their old values. `v_k` starts at the initial model. Loss terms apply to `u` alone. The metric
    "alpha" is the cohort's mean `a_k`.

    Travels: the model down; its change up.
    Clients keep: a personal model and its share `a_k`.
    Server holds: the model.
    Departures: none known. Unlike Google's fedjax, we keep the chain rule's `a_k` in the step of `v_k`, and one `a_k`
        for the whole model. A new client's steps are our addition.

    Args:
        alpha: Where `a_k` starts: 0 is the global model, and 1 the client's own.
        alpha_learning_rate: The step size of `a_k`; by default the models'. 0 keeps it fixed.
        adaptation_steps: The steps that a client which has never trained takes from the global model, to predict.
        adaptation_batch_size: The examples of each of those steps.
    """
    checks.number("alpha", alpha, at_least=0, at_most=1)
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)
    personal = base.solver.without_terms()
    if alpha_learning_rate is None:
        alpha_rate = step_size(learning_rate, options)
    else:
        checks.rate("alpha_learning_rate", alpha_learning_rate)
        alpha_rate = partial(fj.rate_at, alpha_learning_rate, options.get("learning_rate_decay", 1.0))

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        own_key = client.replace(key=fj.derive(client.key, fj.Purpose.PERSONAL))
        track = personal.start(message, own_key, model=client.memory["personal"])
        return base.local_init(message, client).with_scratch(personal=track, alpha=client.memory["alpha"])

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        track = local.scratch["personal"]
        share = local.scratch["alpha"]
        mixed, gradient = personal.gradient(track.replace(params=towards(local.params, track.params, share)), batch)
        slope = trees.dot(trees.subtract(track.params, local.params), gradient)
        return base.step(local, batch).with_scratch(
            personal=personal.descend(mixed.replace(params=track.params), trees.scale(gradient, share)),
            alpha=jnp.clip(share - alpha_rate(local.round) * slope, 0, 1).astype(share.dtype),
        )

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        share = local.scratch["alpha"]
        reply = reply.with_metrics(personal_train_loss=local.scratch["personal"].mean_loss, alpha=share)
        return reply, {**memory, "alpha": share}

    def own_model(local: fj.Local) -> fj.Model:
        return local.scratch["personal"].model

    def mixture(state: fj.State, memory: fj.Memory) -> fj.Model:
        return memory["personal"].replace(params=towards(state.params, memory["personal"].params, memory["alpha"]))

    algorithm = base.extend(
        client_state={"alpha": lambda _: jnp.asarray(alpha, float)},
        metrics=("personal_train_loss", "alpha"),
        local_init=local_init,
        step=step,
        reply=reply,
    ).build("apfl")
    adaptation = Adaptation(adaptation_steps, adaptation_batch_size)
    return algorithm.varied(partial(remembering, adaptation, keeps=own_model, predicts_with=mixture))
