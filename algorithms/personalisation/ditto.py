"""Ditto. Li et al., Fair and Robust Federated Learning Through Personalization, arXiv 2012.04221."""

from typing import Unpack

import jax.numpy as jnp

from fedjax_lib.core import checks, trees
from fedjax_lib.core.algorithm import Algorithm
from fedjax_lib.core.averaging import Options, averaging
from fedjax_lib.core.client import Client
from fedjax_lib.core.exchange import Memory
from fedjax_lib.core.local import Local, proximal
from fedjax_lib.core.messages import Reply, Weighting
from fedjax_lib.core.optimizers import DEFAULT_RATE
from fedjax_lib.core.randomness import Purpose, derive
from fedjax_lib.core.state import State
from fedjax_lib.core.task import Task
from fedjax_lib.core.types import Batch, PyTree, Rate, Scalar


def ditto(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    lam: Scalar = 1.0,
    personal_learning_rate: Rate | None = None,
    weighting: Weighting = "examples",
    **options: Unpack[Options],
) -> Algorithm:
    """FedAvg, while each client also trains a personal model that is pulled towards the global one.

        personal:  v_k <- v_k - personal_lr (g(v_k) + lam (v_k - w))

    `w` is the model received that round, and `v_k` never travels. Both tracks see the same batches, as in
    the authors' code. `v_k` starts at the initial model, and a client that has never trained predicts with `w`.

    Args:
        lam: The pull's strength, lambda: 0 is local training. Keep `lam` times the step size well below 2.
        personal_learning_rate: The personal model's step size; by default the same as the global model's.
    """
    checks.number("lam", lam, at_least=0)
    personal_rate = learning_rate if personal_learning_rate is None else personal_learning_rate
    base = averaging(task, learning_rate, weighting=weighting, **options)
    checks.rate("personal_learning_rate", personal_rate)
    personal = averaging(task, personal_rate, proximal(lam), **options).solver

    def local_init(message: dict[str, PyTree], client: Client) -> Local:
        own_key = client.replace(key=derive(client.key, Purpose.PERSONAL))
        track = personal.start(message, own_key, model=client.memory["personal"])
        return base.local_init(message, client).with_scratch(personal=track)

    def step(local: Local, batch: Batch) -> Local:
        return base.step(local, batch).with_scratch(personal=personal.step(local.scratch["personal"], batch))

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        (reply, memory), track = base.reply(local, client), local.scratch["personal"]
        reply = reply.replace(metrics={**reply.metrics, "personal_train_loss": track.mean_loss})
        return reply, {**memory, "personal": track.model, "trained": jnp.ones((), bool)}

    def personal_model(state: State, client: Client) -> PyTree:
        own = task.layout.join(**client.memory["personal"])
        return trees.select(client.memory["trained"], own, base.global_model(state))

    return base.extend(
        client_state={"personal": lambda setup: setup.model, "trained": lambda _: jnp.zeros((), bool)},
        metrics=("personal_train_loss",),
        local_init=local_init,
        step=step,
        reply=reply,
        personal_model=personal_model,
    ).build("ditto")
