"""KTEPS. Li et al., Preliminary Steps Towards Federated Sentiment Classification, arXiv 2107.11956."""

from typing import Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.distillation._common import divergence
from fedjax_lib.algorithms.personalisation._common.two_copies import keeping_the_private_copy, two_copies, two_tops
from fedjax_lib.algorithms.personalisation.kteps.embeddings import measuring_exposure, projecting
from fedjax_lib.core.step.adaptation import adaptation_work
from fedjax_lib.core.tasks.task import require_task


@fj.tunable("learning_rate", "diversity_weight", "transfer_weight")
def kteps(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    diversity_weight: fj.Scalar = 0.01,
    transfer_weight: fj.Scalar = 0.01,
    temperature: fj.Scalar = 2.0,
    branch_layers: int = 2,
    rank: int | None = None,
    dropped_components: int = 0,
    measure_exposure: bool = False,
    new_client_epochs: int = 5,
    new_client_batch_size: int = 10,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """One encoder under a shared and a private branch, whose features are kept apart while one teaches the other.

    With `r` a branch's features and `l` its logits:

        loss = CE(l_s) + CE(l_p) + diversity_weight HSIC(r_s, r_p)
               + transfer_weight T^2 KL(softmax(l_s / T) || softmax(l_p / T)),  with l_s held fixed

    The shared branch is the global model, and a client predicts by the mean softmax of both.

    Travels: the encoder and the shared branch down; their change up. With `rank`, word embeddings travel projected.
    Clients keep: the private branch.
    Server holds: the encoder and the shared branch.
    Departures: this is our reading of the paper's abstract: the HSIC term, the use of PCA and the defaults were not
        checked against its text.

    Args:
        diversity_weight: The weight of the dependence between the branches' features.
        transfer_weight: The weight of the private branch's distance from the shared one's predictions.
        temperature: `T`.
        branch_layers: The last layers of the model, of which each client has a private copy.
        rank: Word embeddings travel both ways in this many principal directions, as in KTEPS*. It saves traffic, and
            guarantees no privacy.
        dropped_components: The leading principal directions that the first embeddings lose, for pretrained ones.
        measure_exposure: Records the metric "exposure": the AUC with which a reply shows the words that a client used.
        new_client_epochs: A client that has never trained fits its private part for so long before it predicts.
        new_client_batch_size: The batch size of that fitting.
    """
    checks.number("diversity_weight", diversity_weight, at_least=0)
    checks.number("transfer_weight", transfer_weight, at_least=0)
    checks.number("temperature", temperature, above=0)
    checks.count("branch_layers", branch_layers)
    checks.count("rank", 1 if rank is None else rank)
    checks.count("dropped_components", dropped_components, at_least=0)
    work = adaptation_work("new_client_", new_client_batch_size, new_client_epochs)

    def penalty(shared: fj.Forward, private: fj.Forward, batch: fj.Batch) -> jax.Array:
        if shared.features is None:
            raise fj.UsageError("kteps needs the task's loss to return fj.Forward(losses, outputs=..., features=...).")
        diversity = hsic(shared.features, private.features, batch["mask"])
        return diversity_weight * diversity + transfer_weight * transfer(shared.outputs, private.outputs, temperature)

    require_task(task)
    doubled = two_copies(task, two_tops(-branch_layers), penalty)
    method = keeping_the_private_copy(fj.averaging(doubled, learning_rate, weighting=weighting, **options), work)
    if rank is not None or dropped_components:
        method = projecting(method, rank, dropped_components)
    return (measuring_exposure(method) if measure_exposure else method).build("kteps")


def hsic(features: jax.Array, others: jax.Array, mask: jax.Array) -> jax.Array:
    """`trace(K H L H) / (B - 1)^2` over the `B` real rows, with `K` and `L` the Gaussian kernels of the two."""
    real = mask.astype(float)
    rows = real.sum()
    pairs = real[:, None] * real

    def centred_kernel(x: jax.Array) -> jax.Array:
        x = trees.widen(x.reshape(len(x), -1))
        x = jnp.where(mask[:, None], x - x[jnp.argmax(mask)], 0)  # So that equal rows are exactly zero apart.
        squares = jnp.sum(x**2, axis=1)
        distances = jnp.maximum(squares[:, None] + squares - 2 * jnp.matmul(x, x.T, precision="highest"), 0) * pairs
        bandwidth = trees.held(trees.safe_divide(distances.sum(), rows * (rows - 1))) + 1e-8
        kernel = jnp.expm1(-distances / (2 * bandwidth))  # Centring removes the 1.
        means = trees.safe_divide(kernel.sum(axis=1), rows)
        return (kernel - means[:, None] - means + trees.safe_divide(means.sum(), rows)) * pairs

    return trees.safe_divide(jnp.sum(centred_kernel(features) * centred_kernel(others)), (rows - 1) ** 2)


def transfer(teacher: jax.Array, student: jax.Array, temperature: fj.Scalar) -> jax.Array:
    """`T^2 KL(teacher || student)` for each row of logits at temperature `T`. It does not move the teacher."""
    target = jax.nn.softmax(trees.held(fj.as_logits(teacher)) / temperature)
    return temperature**2 * divergence(target, fj.as_logits(student) / temperature)
