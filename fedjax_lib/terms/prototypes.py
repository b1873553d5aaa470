"""FedProc's term: draw each example's features towards the federation's mean for its class."""

import math
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.state import Model, State
from fedjax_lib.core.base.types import Batch, PyTree, Scalar
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.exchange.roles import Role
from fedjax_lib.core.round.algorithm import Method, StatefulTerm
from fedjax_lib.core.round.context import Round
from fedjax_lib.core.round.hooks import Message, Setup
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.solver import Local, Objective
from fedjax_lib.core.tasks.task import Task, labels_of
from fedjax_lib.terms.formulas import prototype_contrast

PrototypeWeighting = Literal["uniform", "examples"]
_PAPER_ROUNDS = 100


def prototype_contrastive(
    alpha: Scalar | None = None,
    temperature: Scalar = 1.0,
    *,
    horizon: int | None = None,
    prototype_weighting: PrototypeWeighting = "uniform",
) -> StatefulTerm:
    """Turns the loss into `alpha L + (1 - alpha) loss`, where `L` classifies by cosine similarity to prototypes.

    The method that has this term keeps a prototype for each class in `state.server["prototypes"]`. After training,
    clients upload the mean features of their classes, and the server averages them over the clients that hold each.
    A class that nobody reported keeps its prototype. An extra exchange in the first round starts them.

    Args:
        alpha: The term's share of the loss. By default it falls from 1 to 0 over `horizon` rounds.
        temperature: Divides the similarities.
        horizon: The rounds over which alpha falls; by default 100.
        prototype_weighting: Whether clients count equally in a prototype, or by their "examples" of its class.
    """
    if alpha is not None:
        checks.number("alpha", alpha, at_least=0, at_most=1)
    if horizon is not None:
        checks.count("horizon", horizon)
    checks.number("temperature", temperature, above=0)
    checks.choice("prototype_weighting", prototype_weighting, ("uniform", "examples"))

    def loss(objective: Objective) -> jax.Array:
        local = objective.local
        share = jnp.maximum(1 - local.round / (horizon or _PAPER_ROUNDS), 0) if alpha is None else alpha
        prototypes = local.received["prototypes"]
        labels = labels_of(objective.batch)
        contrast = prototype_contrast(objective.features, prototypes["means"], prototypes["known"], labels, temperature)
        return share * (contrast - objective.forward.losses)

    return StatefulTerm(loss, partial(_keeping_prototypes, prototype_weighting))


def _keeping_prototypes(weighting: PrototypeWeighting, method: Method) -> Method:
    task = method.task
    task.require("predict", "features")

    def no_prototypes(setup: Setup) -> dict[str, jax.Array]:
        classes, width = _table_shape(task, task.join(setup.model), setup.data.sample())
        return {"means": jnp.zeros((classes, width)), "known": jnp.zeros(classes, bool)}

    def report(model: Model, client: Client) -> tuple[jax.Array, jax.Array]:
        sums, counts = _class_sums(task, task.join(model), client)
        if weighting == "examples":
            return sums, counts
        return trees.safe_divide(sums, counts[:, None]), jnp.minimum(counts, 1)

    def averaged(state: State, sums: jax.Array, weights: jax.Array) -> dict[str, jax.Array]:
        old = state.server["prototypes"]
        held = weights > 0
        means = jnp.where(held[:, None], trees.safe_divide(sums, weights[:, None]), old["means"])
        return {"means": means, "known": old["known"] | held}

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        reply, memory = method.reply(local, client)
        return reply.replace(statistics=(reply.statistics, report(local.model, client))), memory

    def server_update(state: State, inbox: Inbox) -> State:
        # The method sees its own statistics as it sent them.
        combined, replies = (x and x.replace(statistics=x.statistics[0]) for x in (inbox.combined, inbox.replies))
        updated = method.server_update(state, inbox.replace(combined=combined, replies=replies))
        return updated.with_server(prototypes=averaged(state, *inbox.combined.statistics[1]))

    def ask_for_prototypes(round: Round, state: State) -> State:
        def send(state: State, client: Client) -> Message:
            return {name: part for name, part in round.method.send(state, client).items() if name != "prototypes"}

        def answer(message: Message, client: Client) -> tuple[Reply, Memory]:
            return Reply(statistics=report(Model.of(message), client)), {}

        inbox = round.ask(state, answer, send, required=False)
        found = averaged(state, *inbox.combined.statistics)
        return state.with_server(prototypes=trees.select(inbox.accepted, found, state.server["prototypes"]))

    def play(round: Round, state: State) -> State:
        if not round.has_architectures:  # Each of several has prototypes of its own, from its first round on.
            state = round.when(~state.server["prototypes"]["known"].any(), ask_for_prototypes, state)
        return method.play(round, state)

    return method.extend(
        server_state={"prototypes": no_prototypes},
        broadcast=("prototypes",),
        uploads=(Role.STATISTICS,),
        reply=reply,
        server_update=server_update,
        play=play,
    )


def _class_sums(task: Task, model: PyTree, client: Client) -> tuple[jax.Array, jax.Array]:
    """For each class, the sum of the features of the client's examples, and their number."""
    classes, width = _table_shape(task, model, client.data.sample())

    def add_batch(totals: PyTree, batch: Batch) -> PyTree:
        members = jax.nn.one_hot(labels_of(batch), classes) * batch["mask"][:, None]
        features = task.infer("features", model, batch).reshape(len(members), width)
        return trees.add(totals, (jnp.matmul(members.T, features, precision="highest"), members.sum(axis=0)))

    return client.visit(add_batch, (jnp.zeros((classes, width)), jnp.zeros(classes)), client.work.batch_size)


def _table_shape(task: Task, model: PyTree, batch: Batch) -> tuple[int, int]:
    """The number of classes and of features. A single logit stands for two classes."""
    labels_of(batch)
    logits = task.shapes_of("predict", model, batch)
    features = task.shapes_of("features", model, batch)
    return max(2, math.prod(logits.shape[1:])), math.prod(features.shape[1:])
