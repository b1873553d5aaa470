"""Which cluster each client is in, and how well that agrees with the groups that the data was made with."""

import dataclasses
from collections.abc import Callable
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

import fedjax_lib as fj

ClusterOf = Callable[[fj.State, fj.Client], jax.Array]


def assignments(algorithm: fj.Algorithm, state: fj.State, data: fj.FederatedData) -> np.ndarray:
    """The cluster whose model each client predicts with, held-out clients too; -1 without training examples."""
    recovery = getattr(algorithm.at(state).method, "report", None)
    if not isinstance(recovery, Recovery):
        raise fj.UsageError(f"{algorithm.name} finds no clusters. Pass ifca, cfl or kfed.")
    return recovery.assignments(state, data)


def matched_accuracy(truth: ArrayLike, found: ArrayLike) -> float:
    """The share of labels that agree, under the best one-to-one renaming of those `found`."""
    truth, found = (np.unique(np.ravel(labels), return_inverse=True)[1] for labels in (truth, found))
    return float(np.mean(_renamed(found, truth, by=np.ones(len(found), bool)) == truth))


def _renamed(found: np.ndarray, truth: np.ndarray, by: np.ndarray) -> np.ndarray:
    """`found` under the one-to-one renaming that agrees best with `truth` on the rows `by`; -1 without a partner."""
    from scipy.optimize import linear_sum_assignment

    counts = np.zeros((found.max() + 1, truth.max() + 1), int)
    names = np.full(found.max() + 1, -1)
    np.add.at(counts, (found[by], truth[by]), 1)
    clusters, groups = linear_sum_assignment(counts, maximize=True)
    names[clusters] = np.where(counts[clusters, groups] > 0, groups, -1)
    return names[found]


@dataclasses.dataclass(frozen=True, eq=False)
class Recovery:
    """The `report` of a method that finds clusters. It is empty unless `data.about.groups` holds the truth.

    Over the clients that train, "cluster_accuracy" is `matched_accuracy`, and "cluster_rand_index" the adjusted
    Rand index, which is 0 by chance. "held_out_cluster_accuracy" is the share of held-out clients who are right under
    the renaming that suits those who train.
    """

    base: fj.Method
    cluster_of: ClusterOf

    def __call__(self, state: fj.State, data: fj.FederatedData) -> dict[str, float]:
        if (truth := data.about.groups) is None:
            return {}
        from sklearn.metrics import adjusted_rand_score

        found = self.assignments(state, data)
        takes_part = np.arange(data.num_clients) < data.participants
        old = (found >= 0) & takes_part
        new = (found >= 0) & ~takes_part
        right = _renamed(found, truth, by=old) == truth
        figures = {
            "cluster_accuracy": right[old].mean(),
            "cluster_rand_index": adjusted_rand_score(truth[old], found[old]),
        }
        if new.any():
            figures["held_out_cluster_accuracy"] = right[new].mean()
        return figures

    def assignments(self, state: fj.State, data: fj.FederatedData) -> np.ndarray:
        found = fj.evaluate(self._probe, state, data, key=jax.random.key(0), split="train")["client_loss"]
        return np.rint(np.nan_to_num(found, nan=-1)).astype(int)

    @cached_property
    def _probe(self) -> fj.Algorithm:
        """Its clients score their cluster's index, so that evaluation finds it wherever the data is stored."""

        def index(cluster: jax.Array, batch: fj.Batch) -> dict[str, jax.Array]:
            return {"loss": jnp.broadcast_to(cluster, batch["mask"].shape)}

        task = dataclasses.replace(self.base.task, metrics=index, compute_dtype=None)
        probe = self.base.build("assignments")
        return dataclasses.replace(probe, task=task, global_model=lambda state: None, personal_model=self.cluster_of)
