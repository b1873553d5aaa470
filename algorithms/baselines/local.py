"""Training without a federation."""

from typing import Unpack

from fedjax_lib.core.algorithm import Algorithm
from fedjax_lib.core.averaging import alone
from fedjax_lib.core.client import Client
from fedjax_lib.core.collection import Memory
from fedjax_lib.core.local import Local, LocalOptions
from fedjax_lib.core.messages import Reply
from fedjax_lib.core.optimizers import DEFAULT_RATE
from fedjax_lib.core.state import State
from fedjax_lib.core.task import Task
from fedjax_lib.core.tuning import tunable
from fedjax_lib.core.types import PyTree, Rate


@tunable("learning_rate")
def local(task: Task, learning_rate: Rate = DEFAULT_RATE, **options: Unpack[LocalOptions]) -> Algorithm:
    """Every client trains a model of its own, and nothing travels.

    All start from one initial model. A client trains in the rounds in which it is sampled, so it takes as
    many steps as a federated method would give it. There is no global model.

    Travels: nothing.
    Clients keep: a model.
    Server holds: nothing.
    Departures: none; it is a baseline.
    """
    base = alone(task, learning_rate, **options)

    def local_init(message: dict[str, PyTree], client: Client) -> Local:
        return base.local_init(client.memory["model"], client)

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        return Reply(metrics={"train_loss": local.mean_loss}), {"model": local.model}

    def personal_model(state: State, client: Client) -> PyTree:
        return task.layout.join(**client.memory["model"])

    return base.extend(
        client_state={"model": lambda setup: setup.model},
        send=lambda state, client: {},
        local_init=local_init,
        reply=reply,
        server_update=lambda state, inbox: state,
        global_model=lambda state: None,
        personal_model=personal_model,
    ).build("local")
