"""Training on everyone's examples in one place."""

from typing import Unpack

from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Rate
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import alone
from fedjax_lib.core.round.context import Round
from fedjax_lib.core.round.hooks import Message
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.step.solver import Local, LocalOptions
from fedjax_lib.core.tasks.task import Task


@tunable("learning_rate")
def centralized(task: Task, learning_rate: Rate = DEFAULT_RATE, **options: Unpack[LocalOptions]) -> Algorithm:
    """Ordinary training on the pooled examples of all clients: what federation tries to match.

    A round is the cohort's epochs or steps over the whole pool, whoever is in the cohort. As for any method, a round
    that misses its quorum is skipped. The optimiser keeps its state between rounds.

    Travels: nothing.
    Clients keep: nothing.
    Server holds: the model, the optimiser's state and every client's examples.
    Departures: none; it is a baseline.
    """
    base = alone(task, learning_rate, **options)

    def local_init(message: Message, client: Client) -> Local:
        return base.solver.start(message, client, kept=message["solver"])

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        return base.reply(local, client)[0], {"solver": local.optimizer}

    return base.extend(
        server_state={"solver": lambda setup: base.solver.optimizer(setup.round).init(setup.params)},
        broadcast=("solver",),
        local_init=local_init,
        reply=reply,
        play=train_at_the_server,
    ).build("centralized")


def train_at_the_server(round: Round, state: State, data: FederatedData | None = None) -> State:
    """The round of `centralized`, on all clients' examples or on `data`."""
    inbox, kept = round.train_pooled(state, data)
    return round.update(state, inbox).with_server(solver=kept["solver"])
