"""FedNTD's term: keep what the global model knows about the wrong classes."""

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Scalar
from fedjax_lib.core.step.solver import LossTerm, Objective
from fedjax_lib.core.tasks.task import labels_of
from fedjax_lib.terms.formulas import not_true_divergence


def not_true_distillation(beta: Scalar = 1.0, temperature: Scalar = 1.0, *, rescale: bool = False) -> LossTerm:
    """`beta KL(q' || q)`, where `q` and `q'` are the local and the received model's softmax without the true class.

    The received model sees the same augmented batch, in inference mode. With two classes the term is 0.

    Args:
        beta: The term's weight.
        temperature: Divides both models' logits.
        rescale: Multiplies the term by the temperature squared.
    """
    checks.number("beta", beta, at_least=0)
    checks.number("temperature", temperature, above=0)

    def term(objective: Objective) -> jax.Array:
        logits = objective.outputs
        teacher = objective.infer("predict", objective.local.received)
        if logits.ndim == 1 or logits.shape[-1] == 1:  # A single logit stands for two classes.
            return jnp.zeros(())
        labels = labels_of(objective.batch, logits.shape[:-1])
        divergences = not_true_divergence(logits, teacher, labels, temperature).reshape(len(logits), -1)
        counted = objective.task.counted(labels).reshape(divergences.shape)
        means = trees.safe_divide(divergences.sum(axis=1, where=counted), counted.sum(axis=1))
        return beta * (temperature**2 if rescale else 1) * means

    return term
