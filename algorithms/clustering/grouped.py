"""Aggregation by fixed groups. Qayyum et al., Collaborative Federated Learning for Healthcare, arXiv 2101.07511."""

import warnings
from collections.abc import Sequence
from typing import Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.core.placement.devices import Execution, replicate


@fj.tunable("learning_rate")
def grouped(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    groups: Sequence[int] = (),
    weighting: fj.Weighting = "uniform",
    group_weighting: Literal["uniform", "members"] = "uniform",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """One global model, averaged within each known group and then over the groups, so that a small group is heard.

        w^c = the mean of w_k over the replies of group c;   w <- the mean of w^c over the groups that replied

    An aggregator acts within each group.

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model, each client's group, and in a round a mean for each group.
    Departures: this is the paper's algorithm; its equation averages over all clients at once. It defines no weights, so
        the defaults are our reading.

    Args:
        groups: The group of each client. By default those of the data, from its domains or its shifts.
        weighting: How much a reply counts within its group: "uniform", by its "examples", or one weight a client.
        group_weighting: The groups count alike, "uniform", or as much as their "members" that replied, which is FedAvg.
    """
    for group in groups:
        checks.count("groups", group, at_least=0)
    checks.choice("group_weighting", group_weighting, ("uniform", "members"))
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)

    def membership(state: fj.State, client: fj.Client, reply: fj.Reply) -> jax.Array:
        return trees.take(state.server["group_of"], client.id) == state.server["groups"]

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        weights = inbox.cluster_weights if group_weighting == "members" else jnp.sign(inbox.cluster_weights)
        return base.server_update(state, inbox.replace(combined=trees.mean_of_rows(inbox.by_cluster, weights)))

    def learn_groups(state: fj.State, data: fj.FederatedData, key: fj.Key) -> fj.State:
        """On the host, since compiled code cannot read `data.about`."""
        group_of = _group_of(groups, data)
        known = {"group_of": jnp.asarray(group_of), "groups": jnp.asarray(np.unique(group_of))}
        return state.with_server(**replicate(known, Execution(data.mesh)))

    channel = base.channel.replace(membership=membership)
    return base.extend(channel=channel, server_update=server_update, prepare=learn_groups).build("grouped")


def _group_of(given: Sequence[int], data: fj.FederatedData) -> np.ndarray:
    groups = given if len(given) else data.about.groups
    if groups is None:
        message = "The data has no groups, so grouped is FedAvg. Pass groups=, or partition by domains."
        warnings.warn(message, stacklevel=3)
        groups = np.zeros(data.num_clients)
    if len(groups) != data.num_clients:
        raise fj.UsageError(
            f"groups must hold one group for each of the {data.num_clients} clients; got {len(groups)}."
        )
    return np.asarray(groups, np.int32)
