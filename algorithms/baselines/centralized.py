"""Training on everyone's examples in one place."""

from typing import Unpack

from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Rate
from fedjax_lib.core.exchange.client_side import Memory
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.exchange.server_side import settle
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import alone
from fedjax_lib.core.round.method import Method
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.client import Client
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

    def local_init(message: dict[str, PyTree], client: Client) -> Local:
        return base.solver.start(message, client, kept=message["solver"])

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        reply, memory = base.reply(local, client)
        return reply.replace(statistics=local.optimizer), memory  # The sum of one reply is that reply.

    def server_update(state: State, inbox: Inbox) -> State:
        kept = inbox.combined.statistics
        return base.server_update(state, inbox).with_server(solver=state.server["solver"] if kept is None else kept)

    def play(method: Method, state: State, cohort: Cohort) -> State:
        inbox = method.exchange(state, cohort.pooled(state.round))
        nothing = ByteCount.of(0, 0)
        inbox = inbox.replace(counts={**inbox.counts, "bytes_down": nothing, "bytes_up": nothing})
        return settle(state, method.server_update(state, inbox), inbox)

    return base.extend(
        server_state={"solver": lambda setup: base.solver.optimizer(setup.round).init(setup.params)},
        broadcast=("solver",),
        local_init=local_init,
        reply=reply,
        server_update=server_update,
        play=play,
    ).build("centralized")
