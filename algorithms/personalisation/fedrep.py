"""FedRep. Collins et al., Exploiting Shared Representations for Personalized Federated Learning, arXiv 2102.07078."""

from typing import Unpack

import fedjax_lib as fj
from fedjax_lib import checks, filters, parts
from fedjax_lib.core.step.adaptation import PartSolver, adaptation_work


@fj.tunable("learning_rate")
def fedrep(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    private: filters.Part = "head",
    head_epochs: int = 10,
    body_learning_rate: fj.Rate | None = None,
    new_client_epochs: int = 10,
    new_client_batch_size: int = 10,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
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
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)
    body_rate = learning_rate if body_learning_rate is None else body_learning_rate
    checks.rate("body_learning_rate", body_rate)
    body_solver = fj.averaging(task, body_rate, **options).solver

    def head(local: fj.Local) -> PartSolver:
        return PartSolver(base.solver, local.memory["private"])

    def body(local: fj.Local) -> PartSolver:
        return PartSolver(body_solver, parts.without(local.model, local.memory["private"]))

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        local = base.local_init(message, client)
        return body(local).restart(local).with_scratch(head_optimizer=head(local).restart(local).optimizer)

    def head_step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        moved = head(local).step(local.replace(optimizer=local.scratch["head_optimizer"]), batch)
        return moved.replace(optimizer=local.optimizer).with_scratch(head_optimizer=moved.optimizer)

    def body_step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        return body(local).step(local, batch)

    def train(local: fj.Local, client: fj.Client) -> fj.Local:
        return client.train(body_step, client.train(head_step, local, fj.Work(client.work.batch_size, head_epochs)))

    method = base.extend(
        local_init=local_init, step=lambda local, batch: body_step(head_step(local, batch), batch), train=train
    )
    return fj.keeping_private(method, private, work).build("fedrep")
