"""FedProto. Tan et al., Federated Prototype Learning across Heterogeneous Clients, arXiv 2105.00243."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks
from fedjax_lib.algorithms.distillation._common import classes_and_features, memberships
from fedjax_lib.algorithms.distillation.fedproto.prototypes import ClassSums, PrototypeModel, Prototypes, by_prototypes
from fedjax_lib.core.transforms.newcomers import catching_up

_LEAST_INFERENCE_BATCH = 32


def prototype_distance(lam: fj.Scalar) -> fj.LossTerm:
    """`lam` times the mean squared difference between an example's features and its class's prototype, if any."""

    def term(objective: fj.Objective) -> jax.Array:
        prototypes = objective.local.received["prototypes"]
        labels = fj.labels_of(objective.batch)
        errors = objective.forward.features.reshape(len(labels), -1) - prototypes.means[labels]
        return lam * jnp.where(prototypes.valid[labels], jnp.mean(errors**2, axis=-1), 0)

    return term


@fj.tunable("learning_rate", "lam")
def fedproto(
    task: fj.Tasks,
    learning_rate: fj.Rate = 0.01,
    *,
    lam: fj.Scalar = 1.0,
    weighting: Literal["examples", "uniform"] = "examples",
    embeddings: Literal["after_training", "last_epoch"] = "after_training",
    assignment: Sequence[int] = (),
    new_client_epochs: int = 100,
    new_client_batch_size: int = 10,
    uplink: Sequence[fj.Uplink] = (),
    **options: Unpack[fj.LocalOptions],
) -> fj.Algorithm:
    """Clients keep their own models, of any architectures, and share only the mean features of their classes.

        local:    loss = CE + lam mean_d (f_k(x) - P_y)^2
        client:   P_kc = the mean of f_k over its examples of class c
        server:   P_c <- sum_S n_kc P_kc / sum_S n_kc
        predict:  the class, among those that the client holds, whose P_c is nearest to f_k(x)

    "accuracy" is that prediction's; "head_accuracy" and "loss" are those of the model's own head, which also predicts
    until there are prototypes.

    Travels: no weights. A prototype for each class down; the mean, the count and the number of each class that the
        client holds up.
    Clients keep: a model, and which classes they hold.
    Server holds: a prototype for each class.
    Departures: the penalty is the mean squared error of the authors' code, to which their values of `lam` belong. The
        paper's Eq. 6 divides once more by the number of holders, a misprint. The paper uses a momentum of 0.5.

    Args:
        task: One task, or a list of them, one an architecture. Their features must have one size.
        lam: The weight of the distance from the prototypes. At 0 clients train alone.
        weighting: A client's mean counts by its "examples" of the class, or is "uniform" as in the authors' code.
        embeddings: What a client averages: one pass in inference mode "after_training", or as in the authors'
            code the features of its "last_epoch", with dropout on.
        assignment: The index of each client's architecture. A short list repeats; by default they take turns.
        new_client_epochs: A client that has never trained first takes as many steps as the average client has, to
            predict: at most so many epochs.
        new_client_batch_size: The examples of each of those steps.
    """
    checks.number("lam", lam, at_least=0)
    checks.choice("weighting", weighting, ("examples", "uniform"))
    checks.choice("embeddings", embeddings, ("after_training", "last_epoch"))
    tasks = fj.as_tasks(task)

    def no_prototypes(setup: fj.Setup) -> Prototypes:
        classes, features = classes_and_features(tasks, setup.data.sample())
        return Prototypes.none(classes, math.prod(features))

    def method_of(task: fj.Task) -> fj.Method:
        task.require("predict", "features")
        base = fj.averaging(task, learning_rate, prototype_distance(lam), uplink=uplink, **options)

        def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
            return base.local_init({**message, **client.memory["model"]}, client)

        def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
            own = local.scratch["sums"] if embeddings == "last_epoch" else _sums_after_training(task, local, client)
            sent = own if weighting == "examples" else own.counting_once()
            reply = fj.Reply(statistics=sent, metrics={"train_loss": local.mean_loss}, wire_bytes=own.wire_bytes)
            return reply, {"model": local.model, "held": local.memory["held"] | (own.counts > 0)}

        def personal_model(state: fj.State, client: fj.Client) -> PrototypeModel:
            network = task.join(client.memory["model"])
            return PrototypeModel(network, state.server["prototypes"].among(client.memory["held"]))

        method = dataclasses.replace(base, uploads=frozenset()).extend(
            client_state={"model": lambda setup: setup.model, "held": lambda setup: no_prototypes(setup).valid},
            server_state={"prototypes": no_prototypes},
            shared=("prototypes",),
            uploads=(fj.Role.STATISTICS,),
            send=lambda state, client: {"prototypes": state.server["prototypes"]},
            local_init=local_init,
            reply=reply,
            server_update=lambda state, inbox: _with_sums(state, inbox.combined.statistics),
            play=_play_together if len(tasks) > 1 else base.play,
            scored_by=by_prototypes,
            global_model=lambda state: None,
            personal_model=personal_model,
        )
        return _summing_last_epoch(method) if embeddings == "last_epoch" else method

    newcomers = partial(catching_up, lambda _, memory: memory["held"].any(), new_client_epochs, new_client_batch_size)
    return fj.mixed("fedproto", [method_of(task) for task in tasks], assignment).varied(newcomers)


def _with_sums(state: fj.State, sums: ClassSums) -> fj.State:
    return state.with_server(prototypes=state.server["prototypes"].updated(sums))


def _play_together(round: fj.Round, state: fj.State) -> fj.State:
    """Clients of all architectures share the prototypes."""
    each = [group.inbox.combined.statistics for group in round.exchanges(state)]
    return _with_sums(state, jax.tree.map(lambda *sums: sum(sums), *each))


def _sums_after_training(task: fj.Task, local: fj.Local, client: fj.Client) -> ClassSums:
    model = task.join(local.model)
    prototypes = local.received["prototypes"]

    def add_batch(sums: ClassSums, batch: fj.Batch) -> ClassSums:
        return sums.adding(task.infer("features", model, batch), memberships(batch, len(sums.counts)))

    batch_size = client.work.batch_size and max(client.work.batch_size, _LEAST_INFERENCE_BATCH)
    return client.visit(add_batch, ClassSums.empty(prototypes), batch_size)


def _summing_last_epoch(method: fj.Method) -> fj.Method:
    """`method`, with the features of the last epoch's steps summed in `scratch["sums"]`."""
    task = method.task

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        data = client.data
        first = 0 if data is None else client.steps - client.work.batches_per_epoch(data.train, client.size)
        sums = ClassSums.empty(message["prototypes"])
        return method.local_init(message, client).with_scratch(sums=sums, first_counted=jnp.int32(first))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        key = fj.derive(local.key, fj.Purpose.STEPS, local.steps)
        seen = batch
        if task.augment is not None:
            seen = {**task.augment(batch, fj.derive(key, fj.Purpose.AUGMENTATION)), "mask": batch["mask"]}
        features = task.forward(task.join(local.model), seen, key).features
        sums = local.scratch["sums"]
        counted = memberships(seen, len(sums.counts)) * (local.steps >= local.scratch["first_counted"])
        return method.step(local.with_scratch(sums=sums.adding(features, counted)), batch)

    return method.extend(local_init=local_init, step=step)
