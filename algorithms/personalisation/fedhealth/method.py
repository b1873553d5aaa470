"""FedHealth. Chen et al., A Federated Transfer Learning Framework for Wearable Healthcare, arXiv 1907.09173."""

from functools import partial
from typing import Unpack

import jax
import jax.numpy as jnp

from fedjax_lib.algorithms.personalisation.fedhealth.server_examples import at_the_server, server_training
from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.compiling import Program
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Batch, Key, PyTree, Rate, Scalar
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.messages import Reply, Weighting
from fedjax_lib.core.round.algorithm import Algorithm, Method, Stage, staged
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.hooks import Message, Setup
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.adaptation import PartSolver, adaptation_work
from fedjax_lib.core.step.client import Client, Work
from fedjax_lib.core.step.solver import Local, LossTerm, Objective, local_options
from fedjax_lib.core.tasks.filters import Part
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.core.transforms.local_parameters import keeping_private

_INFERENCE_BATCH = 256


@tunable("learning_rate", "eta")
def fedhealth(
    task: Task,
    learning_rate: Rate = 0.01,
    *,
    pretraining_rounds: int = 0,
    federated_rounds: int = 20,
    eta: Scalar = 0.01,
    private: Part = "dense",
    finetune_learning_rate: Rate | None = None,
    new_client_epochs: int = 5,
    new_client_batch_size: int = 10,
    weighting: Weighting = "examples",
    **options: Unpack[Options],
) -> Algorithm:
    """The server trains a model, its users improve it by FedAvg, and each then tunes the dense layers for itself.

    In that last stage the convolutions are frozen, nothing is uploaded, and with `D` features:

        loss = CE + eta ||Cov_S - Cov_T||^2 / (4 D^2)

    The features are the inputs of the head: `Cov_T` is their covariance in the user's batch, and `Cov_S` that in the
    server's examples under the federated model. Without pretraining, it is that of the user's batch under the federated
    model. The server's examples are the training examples that belong to no client. The global model is the server's,
    and then the federated one. `aggregator` and `uplink` act on the federated rounds.

    Travels: the model down and its change up. In the last stage, the federated model, or its frozen layers and a
        covariance, down; nothing up.
    Clients keep: their tuned dense layers, in the last stage.
    Server holds: the model; with pretraining, also examples of its own and their features' covariance.
    Departures: the paper says neither how models are merged nor which tensors are compared, so FedAvg and the head's
        inputs are our reading. Uploads are not encrypted unless a stage such as `secure.paillier` is added.

    Args:
        pretraining_rounds: First the server does the cohort's epochs or steps on its own examples, so many times.
        federated_rounds: Then come so many rounds of FedAvg. All later ones fine-tune.
        eta: The weight of the CORAL term.
        private: What users tune and keep: the "dense" layers after the last convolution, or another filter.
        finetune_learning_rate: The step size of the last stage; by default that of the others.
        new_client_epochs: A client that has never trained fits its private part for so long before it predicts.
        new_client_batch_size: The batch size of that fitting.
    """
    checks.count("pretraining_rounds", pretraining_rounds, at_least=0)
    checks.count("federated_rounds", federated_rounds, at_least=0)
    checks.number("eta", eta, at_least=0)
    work = adaptation_work("new_client_", new_client_batch_size, new_client_epochs)
    federated = averaging(task, learning_rate, weighting=weighting, **options).build("fedhealth")
    task.require("features")
    tuning_rate = learning_rate if finetune_learning_rate is None else finetune_learning_rate
    checks.rate("finetune_learning_rate", tuning_rate)
    alone = local_options(options)
    term = _coral_term(eta)
    tuning = _tuning(averaging(task, tuning_rate, term, **alone), pretraining_rounds > 0, private, work, term)
    measure = Program(partial(_server_covariance, task))

    def start_tuning(state: State, data: FederatedData, key: Key) -> State:
        model = federated.global_model(state)
        state = tuning.init(key, data, params=model)
        return state.with_server(covariance=measure(model, data, key)) if pretraining_rounds else state

    earlier = [
        Stage(server_training(task, learning_rate, **alone), pretraining_rounds),
        Stage(federated, federated_rounds),
    ]
    return staged("fedhealth", [*(stage for stage in earlier if stage.rounds), Stage(tuning, enter=start_tuning)])


def covariance(features: jax.Array, mask: jax.Array) -> jax.Array:
    """The sample covariance of the real rows; zero if they are fewer than two."""
    rows, real = features.reshape(len(features), -1), mask[:, None]
    centred = jnp.where(real, rows - trees.safe_divide(jnp.sum(rows, axis=0, where=real), mask.sum()), 0)
    return jnp.matmul(centred.T, centred, precision="highest") / jnp.maximum(mask.sum() - 1, 1)


def coral(source: jax.Array, features: jax.Array, mask: jax.Array) -> jax.Array:
    """`||source - Cov(features)||^2 / (4 D^2)`; zero with fewer than two real rows."""
    return jnp.where(mask.sum() > 1, jnp.mean((source - covariance(features, mask)) ** 2) / 4, 0)


def _coral_term(eta: Scalar) -> LossTerm:
    def term(objective: Objective) -> jax.Array:
        received, mask = objective.local.received, objective.batch["mask"]
        if (source := received.get("covariance")) is None:
            source = covariance(objective.infer("features", received["federated"]), mask)
        return eta * coral(source, objective.features, mask)

    return term


def _tuning(base: Method, has_examples: bool, private: Part, work: Work | None, term: LossTerm) -> Algorithm:
    """The last stage. The server keeps the federated model whole, and changes nothing any more."""
    task = base.task

    def solver(local: Local) -> PartSolver:
        return PartSolver(base.solver, local.memory["private"])

    def local_init(message: Message, client: Client) -> Local:
        local = base.local_init(message, client)
        return solver(local).restart(local)

    def no_covariance(setup: Setup) -> jax.Array:
        size = task.infer("features", task.join(setup.model), setup.data.sample()).size
        return jnp.zeros((size, size), float)

    alone = base.extend(
        broadcast=("covariance" if has_examples else "federated",),
        local_init=local_init,
        step=lambda local, batch: solver(local).step(local, batch),
        reply=lambda local, client: (Reply(metrics={"train_loss": local.mean_loss}), local.memory),
        server_update=lambda state, inbox: state,
    )
    method = keeping_private(alone, private, work, [term]).extend(
        server_state={
            "federated": lambda setup: setup.model,
            **({"covariance": no_covariance} if has_examples else {}),
        },
        global_model=lambda state: task.join(state.server["federated"]),
    )
    return method.build("fedhealth")


def _server_covariance(task: Task, model: PyTree, data: FederatedData, key: Key) -> jax.Array:
    server = Client(jnp.int32(0), key, jnp.int32(0), {}, at_the_server(data))
    # Sums about a point among the features lose less to cancellation than sums about zero.
    origin = task.infer("features", model, data.sample()).ravel().astype(float)

    def add_batch(sums: tuple[jax.Array, jax.Array], batch: Batch) -> tuple[jax.Array, jax.Array]:
        rows = task.infer("features", model, batch).reshape(len(batch["mask"]), -1)
        rows = jnp.where(batch["mask"][:, None], rows - origin, 0)
        return trees.add(sums, (rows.sum(axis=0), jnp.matmul(rows.T, rows, precision="highest")))

    total, products = server.visit(add_batch, trees.zeros_like((origin, jnp.outer(origin, origin))), _INFERENCE_BATCH)
    return (products - jnp.outer(total, total) / server.size) / jnp.maximum(server.size - 1, 1)
