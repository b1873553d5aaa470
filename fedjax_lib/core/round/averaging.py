"""The hooks of FedAvg, from which most methods start."""

from collections.abc import Sequence
from typing import Unpack

from fedjax_lib.core.base import shapes, trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Rate
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Aggregator, Channel, Reply, Weighting
from fedjax_lib.core.exchange.uplink import Uplink
from fedjax_lib.core.round.algorithm import Method
from fedjax_lib.core.round.hooks import Message, Setup
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.optimizers import DEFAULT_RATE, DefaultRate, Optimizer, per_round
from fedjax_lib.core.step.solver import Local, LocalOptions, LossTerm, local_options, local_solver
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError

_UNIT_RATE = DefaultRate(1.0)


class ClientOptions(LocalOptions, total=False):
    """The settings of `averaging` for a method that has a server optimiser of its own."""

    aggregator: Aggregator | None
    uplink: Sequence[Uplink]


class Options(ClientOptions, total=False):
    """The settings that a method hands on to `averaging`."""

    server_learning_rate: Rate
    server_optimizer: Optimizer


def averaging(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *own_terms: LossTerm,
    weighting: Weighting = "examples",
    server_learning_rate: Rate = _UNIT_RATE,
    server_optimizer: Optimizer = "sgd",
    aggregator: Aggregator | None = None,
    uplink: Sequence[Uplink] = (),
    **options: Unpack[LocalOptions],
) -> Method:
    """Clients train from the server's model, and the server descends along minus their combined change.

    Untrained model state is combined likewise, and bypasses the server's optimiser.

    Args:
        task: What is learned.
        learning_rate: The clients' step size: a number, a schedule over rounds, or one number a client.
        own_terms: The method's additions to the clients' loss, beside the user's `terms`.
        weighting: How much a reply counts: by its client's "examples", "uniform", or one weight a client.
        server_learning_rate: The server's step size: a number, or a schedule over rounds.
        server_optimizer: The server's optimiser, in the same forms as `optimizer`.
        aggregator: A rule in place of the weighted mean.
        uplink: Transforms that each reply passes on its way.
        options: See `local_solver`.
    """
    solver = local_solver(task, learning_rate, **options).adding(*own_terms)
    optimizer = per_round("server_", server_optimizer, server_learning_rate)

    def start_optimizer(setup: Setup) -> PyTree:
        return optimizer(setup.round).init(setup.params)

    def send(state: State, client: Client) -> Message:
        return {**state.model}

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        return Reply(local.delta, local.model_state, metrics={"train_loss": local.mean_loss}), local.memory

    def server_update(state: State, inbox: Inbox) -> State:
        shapes.require_same("reply", "the parameters in its delta", state.params, inbox.combined.delta)
        gradient = trees.scale(inbox.combined.delta, -1)
        updates, optimizer_state = optimizer(state.round).update(gradient, state.server["optimizer"], state.params)
        model_state = inbox.combined.model_state
        return state.with_server(optimizer=optimizer_state).replace(
            params=trees.add(state.params, updates),
            model_state=state.model_state if model_state is None else model_state,
        )

    def global_model(state: State) -> PyTree:
        return task.join(state.model)

    return Method(
        solver,
        send,
        solver.start,
        solver.step,
        reply,
        server_update,
        global_model,
        channel=Channel(weighting, aggregator, uplink),
        server_state={"optimizer": start_optimizer},
    )


def alone(task: Task, learning_rate: Rate = DEFAULT_RATE, **options: Unpack[LocalOptions]) -> Method:
    """`averaging` for a method in which nothing travels, so that a setting of the server or the uplink is refused."""
    if others := sorted(options.keys() - local_options(options).keys()):
        raise UsageError(f"{others[0]} must be left out: this method has no server, and sends nothing.")
    return averaging(task, learning_rate, **options)
