"""LG-FedAvg. Liang et al., Think Locally, Act Globally, arXiv 2001.01523."""

from typing import Unpack

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks, parts, trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Batch, PyTree, Rate
from fedjax_lib.core.exchange.messages import Weighting
from fedjax_lib.core.round.algorithm import Algorithm, Stage, staged
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.adaptation import adaptation_work
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.tasks.filters import Part
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.core.transforms.local_parameters import keeping_private
from fedjax_lib.errors import UsageError


@tunable("learning_rate")
def lg_fedavg(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    private: Part = "body",
    warmup_rounds: int = 0,
    new_client_epochs: int = 5,
    new_client_batch_size: int = 10,
    weighting: Weighting = "examples",
    **options: Unpack[Options],
) -> Algorithm:
    """Each client keeps the first layers, its own representation, and only the last ones are averaged.

        client:  (b_k, h_k) <- local SGD from (b_k, h)
        server:  h <- sum_k p_k h_k

    There is no global model. For inputs of no known client, `ensemble_logits` asks all the clients' models.

    Travels: the head down; its change up. During a warm-up, the whole model.
    Clients keep: the body.
    Server holds: the head.
    Departures: by default only the last layer is shared, and there is no warm-up. The authors' code shares two or three
        layers, after hundreds of rounds of FedAvg.

    Args:
        private: What clients keep: the "body", "first:N" layers, or paths such as "Dense_0". A list is their union.
        warmup_rounds: Rounds of FedAvg before that, as in the authors' code. Clients then start from its model.
        new_client_epochs: A client that has never trained fits its private part for so long before it predicts.
        new_client_batch_size: The batch size of that fitting.
    """
    checks.count("warmup_rounds", warmup_rounds, at_least=0)
    work = adaptation_work("new_client_", new_client_batch_size, new_client_epochs)
    base = averaging(task, learning_rate, weighting=weighting, **options)
    split = keeping_private(base, private, work).build("lg_fedavg")
    if not warmup_rounds:
        return split
    return staged("lg_fedavg", [Stage(base.build("lg_fedavg"), warmup_rounds), Stage(split)])


def ensemble_logits(algorithm: Algorithm, state: State, batch: Batch) -> jax.Array:
    """The mean of the logits that the models of all clients that have trained give for `batch`."""
    if not isinstance(state.clients, dict) or "private" not in state.clients:
        raise UsageError("state must be past the warm-up, with its clients' private parts on the devices.")
    task = algorithm.task

    def logits(index: jax.Array) -> PyTree:
        own = trees.take(state.clients["private"], index)
        return task.infer(
            "predict",
            task.join(parts.filled(state.model.replace(frozen=None), own).replace(frozen=state.frozen)),
            batch,
        )

    trained = state.clients["private_fitted"]
    return trees.mean_of_rows(jax.lax.map(logits, jnp.arange(len(trained))), trained)
