"""What the parties could learn of each other from the simulated transcript."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.splitting.vertical import leakage
from fedjax_lib.algorithms.splitting.vertical.network import ACTIVE, JointNetwork, passive, seen_by
from fedjax_lib.core.base.compiling import Program

Totals = dict[str, tuple[jax.Array, jax.Array]]
"""For each measure and each gradient that is sent, the weighted sum of its values, and the sum of the weights."""

DIRECT = "label_leak_direct"
NORM = "label_leak_norm"
DIRECTION = "label_leak_direction"
_MOST_SCORED_ROWS = 2000


def no_label_leaks(names: Sequence[str], gradients: int) -> Totals:
    return {name: (jnp.zeros(gradients), jnp.zeros(gradients)) for name in names}


def add_label_leaks(totals: Totals, sent: list[jax.Array], batch: fj.Batch) -> Totals:
    """Count one batch. The norm and the direction are to tell class 1 from the rest."""
    labels = fj.labels_of(batch)
    mask = batch["mask"]
    gradients = jax.lax.stop_gradient(jnp.stack(sent))
    measures: dict[str, Callable[[jax.Array], fj.Weighted]] = {
        DIRECT: lambda rows: leakage.direct_leak(rows, labels, mask),
        NORM: lambda rows: leakage.norm_leak(rows, labels == 1, mask),
        DIRECTION: lambda rows: leakage.direction_leak(rows, labels == 1, mask),
    }
    found = {name: jax.vmap(measures[name])(gradients) for name in totals}
    return trees.add(totals, {name: (values * weights, weights) for name, (values, weights) in found.items()})


def worst_label_leaks(totals: Totals) -> dict[str, jax.Array]:
    """The mean leak to the passive party that learned most. Without a batch of both classes nothing leaked."""
    return {
        name: jnp.where(weights > 0, trees.safe_divide(sums, weights), 0.5).max()
        for name, (sums, weights) in totals.items()
    }


def feature_inference(
    network: JointNetwork, known_rows: int
) -> Callable[[fj.State, fj.FederatedData], dict[str, float]]:
    """Ours: the active party knows the others' inputs on a few rows, and regresses them on all that it sees.

    It reports the share of those inputs' variance that this explains on other training rows, and as the baseline the
    share that the party's own columns and labels explain without the messages.
    """

    @Program
    def views(state: fj.State, data: fj.FederatedData) -> tuple[fj.PyTree, ...]:
        rows = jnp.arange(data.train.num_examples)
        holders = state.model_state
        batch = data.batch(data.train, rows, rows >= 0)

        def inputs(parties: Sequence[str]) -> list[jax.Array]:
            return [seen_by(holders[party]["columns"], batch)["x"] for party in parties if "columns" in holders[party]]

        messages, _ = network.messages(state.params, holders, batch, None)
        return inputs([ACTIVE]), batch["y"], network.joined(messages), inputs(passive(holders))

    def report(state: fj.State, data: fj.FederatedData) -> dict[str, float]:
        size = int(data.train.offsets[data.participants])
        rows = np.random.default_rng(0).permutation(size)[: known_rows + _MOST_SCORED_ROWS]
        examples = {name: np.asarray(column)[rows] for name, column in data.train.examples.items()}
        train = data.train.replace(examples=examples, num_examples=len(rows))
        own, y, received, hidden = jax.device_get(views(state, data.replace(train=train, validation=None, test=None)))
        own.append(y if y.dtype.kind == "f" else y.reshape(len(y), 1) == np.unique(y))
        if not np.isfinite(messages := _side_by_side(received)).all():
            return {}
        scaled = messages / np.where((spread := messages.std(axis=0)) > 0, spread, 1)
        return {
            "feature_leak": explained(_side_by_side([*own, scaled]), _side_by_side(hidden), known_rows),
            "feature_leak_baseline": explained(_side_by_side(own), _side_by_side(hidden), known_rows),
        }

    return report


def explained(seen: np.ndarray, hidden: np.ndarray, known: int) -> float:
    """R squared of a ridge regression, which is fitted and tuned on the first `known` rows and scored on the rest."""
    from sklearn.linear_model import RidgeCV

    decoder = RidgeCV(np.logspace(-4, 4, 9), alpha_per_target=True).fit(seen[:known], hidden[:known])
    truth = hidden[known:]
    errors = truth - decoder.predict(seen[known:]).reshape(truth.shape)
    return float(1 - np.sum(errors**2) / max(np.sum((truth - truth.mean(axis=0)) ** 2), np.finfo(float).tiny))


def _side_by_side(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([each.reshape(len(each), -1) for each in arrays], axis=1, dtype=float)
