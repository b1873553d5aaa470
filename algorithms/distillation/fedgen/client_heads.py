"""How the heads that a cohort returned judge generated features."""

from typing import Literal

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import parts, trees
from fedjax_lib.algorithms.distillation._common import cross_entropy, shares_of
from fedjax_lib.algorithms.distillation.fedgen.generator import EnsembleLoss

Ensemble = Literal["logits", "by_label"]


def head_of(task: fj.Task, params: fj.PyTree, sample: fj.Batch) -> fj.PyTree:
    """`params`, which may already lack some leaves, with None for those that the head does not read."""
    return parts.only(params, task.in_head(task.init(jax.random.key(0), sample), sample))


def ensemble_loss_of(task: fj.Task, ensemble: Ensemble, state: fj.State, inbox: fj.Inbox) -> EnsembleLoss:
    """The cross-entropy of the heads' mean logits, or of each head by its share of the label's count."""
    sample = inbox.cohort.data.sample()
    heads = jax.vmap(trees.add, (None, 0))(head_of(task, state.params, sample), inbox.rows.delta)
    label_shares = shares_of((1 + inbox.rows.statistics) * inbox.usable[:, None])
    # A head does not read the body, so any body completes the model.
    body, model_state = task.layout.split(task.init(jax.random.key(0), sample))
    model_state = parts.filled(inbox.combined.model_state, model_state)

    def ensemble_loss(features: jax.Array, labels: jax.Array) -> jax.Array:
        def logits_of(head: fj.PyTree) -> jax.Array:
            model = task.layout.join(parts.filled(head, body), model_state)
            return fj.as_logits(task.from_features(model, features, sample))

        logits = jax.vmap(logits_of)(heads)
        if ensemble == "logits":
            return cross_entropy(jnp.tensordot(shares_of(inbox.usable), logits, 1, precision="highest"), labels)
        return jnp.sum(label_shares[:, labels] * jax.vmap(cross_entropy, (0, None))(logits, labels), axis=0)

    return ensemble_loss
