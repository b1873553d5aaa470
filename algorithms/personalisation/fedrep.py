"""FedRep. Collins et al., Exploiting Shared Representations for Personalized Federated Learning, arXiv 2102.07078."""

from typing import Unpack

from fedjax_lib.core.base import checks, parts
from fedjax_lib.core.base.types import Batch, Rate
from fedjax_lib.core.exchange.messages import Weighting
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.hooks import Message
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.adaptation import PartSolver, adaptation_work
from fedjax_lib.core.step.client import Client, Work
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.step.solver import Local
from fedjax_lib.core.tasks.filters import Part
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.core.transforms.local_parameters import keeping_private


@tunable("learning_rate")
def fedrep(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    private: Part = "head",
    head_epochs: int = 10,
    body_learning_rate: Rate | None = None,
    new_client_epochs: int = 10,
    new_client_batch_size: int = 10,
    weighting: Weighting = "examples",
    **options: Unpack[Options],
) -> Algorithm:
    """Each client first fits its own head to the shared body, and then trains the body under that head.

        client:  h_k <- head_epochs of SGD with b frozen;   b_k <- the cohort's work from b, with h_k frozen
        server:  b <- sum_k p_k b_k

    Heads never travel, so there is no global model. In a loop of your own, `step` takes one step of the head and then
    one of the body.

    Travels: the body down; its change up.
    Clients keep: the head.
    Server holds: the body.
    Departures: none known.

    Args:
        private: The head: "head", "last:N" layers, or paths such as "Dense_1". A list is their union.
        head_epochs: Passes over a client's examples that train only its head.
        body_learning_rate: The body's step size; by default the same as the head's.
        new_client_epochs: A client that has never trained fits its private part for so long before it predicts.
        new_client_batch_size: The batch size of that fitting.
    """
    checks.count("head_epochs", head_epochs)
    work = adaptation_work("new_client_", new_client_batch_size, new_client_epochs)
    base = averaging(task, learning_rate, weighting=weighting, **options)
    body_rate = learning_rate if body_learning_rate is None else body_learning_rate
    checks.rate("body_learning_rate", body_rate)
    body_solver = averaging(task, body_rate, **options).solver

    def head(local: Local) -> PartSolver:
        return PartSolver(base.solver, local.memory["private"])

    def body(local: Local) -> PartSolver:
        return PartSolver(body_solver, parts.without(local.model, local.memory["private"]))

    def local_init(message: Message, client: Client) -> Local:
        local = base.local_init(message, client)
        return body(local).restart(local).with_scratch(head_optimizer=head(local).restart(local).optimizer)

    def head_step(local: Local, batch: Batch) -> Local:
        moved = head(local).step(local.replace(optimizer=local.scratch["head_optimizer"]), batch)
        return moved.replace(optimizer=local.optimizer).with_scratch(head_optimizer=moved.optimizer)

    def body_step(local: Local, batch: Batch) -> Local:
        return body(local).step(local, batch)

    def train(local: Local, client: Client) -> Local:
        return client.train(body_step, client.train(head_step, local, Work(client.work.batch_size, head_epochs)))

    method = base.extend(
        local_init=local_init, step=lambda local, batch: body_step(head_step(local, batch), batch), train=train
    )
    return keeping_private(method, private, work).build("fedrep")
