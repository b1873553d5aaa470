"""LG-FedAvg. Liang et al., Think Locally, Act Globally, arXiv 2001.01523."""

from typing import Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, filters, parts, trees
from fedjax_lib.core.step.adaptation import adaptation_work


@fj.tunable("learning_rate")
def lg_fedavg(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    private: filters.Part = "body",
    warmup_rounds: int = 0,
    new_client_epochs: int = 5,
    new_client_batch_size: int = 10,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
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
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)
    split = fj.keeping_private(base, private, work).build("lg_fedavg")
    if not warmup_rounds:
        return split
    return fj.staged("lg_fedavg", [fj.Stage(base.build("lg_fedavg"), warmup_rounds), fj.Stage(split)])


def ensemble_logits(algorithm: fj.Algorithm, state: fj.State, batch: fj.Batch) -> jax.Array:
    """The mean of the logits that the models of all clients that have trained give for `batch`."""
    if not isinstance(state.clients, dict) or "private" not in state.clients:
        raise fj.UsageError("state must be past the warm-up, with its clients' private parts on the devices.")
    task = algorithm.task

    def logits(index: jax.Array) -> fj.PyTree:
        own = trees.take(state.clients["private"], index)
        model = parts.filled(fj.Model.of(state.model), own).replace(frozen=state.frozen)
        return task.infer("predict", task.join(model), batch)

    trained = state.clients["private_fitted"]
    return trees.mean_of_rows(jax.lax.map(logits, jnp.arange(len(trained))), trained)
