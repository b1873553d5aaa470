"""Training on everyone's examples in one place."""

from typing import Unpack

import fedjax_lib as fj
from fedjax_lib.core.round.averaging import alone


@fj.tunable("learning_rate")
def centralized(
    task: fj.Task, learning_rate: fj.Rate = fj.DEFAULT_RATE, **options: Unpack[fj.LocalOptions]
) -> fj.Algorithm:
    """Ordinary training on the pooled examples of all clients: what federation tries to match.

    A round is the cohort's epochs or steps over the whole pool, whoever is in the cohort. As for any method, a round
    that misses its quorum is skipped. The optimiser keeps its state between rounds.

    Travels: nothing.
    Clients keep: nothing.
    Server holds: the model, the optimiser's state and every client's examples.
    Departures: none; it is a baseline.
    """
    base = alone(task, learning_rate, **options)

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.solver.start(message, client, kept=message["solver"])

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        return base.reply(local, client)[0], {"solver": local.optimizer}

    return base.extend(
        server_state={"solver": lambda setup: base.solver.optimizer(setup.round).init(setup.params)},
        broadcast=("solver",),
        local_init=local_init,
        reply=reply,
        play=train_at_the_server,
    ).build("centralized")


def train_at_the_server(round: fj.Round, state: fj.State, data: fj.FederatedData | None = None) -> fj.State:
    """The round of `centralized`, on all clients' examples or on `data`."""
    inbox, kept = round.train_pooled(state, data)
    return round.update(state, inbox).with_server(solver=kept["solver"])
