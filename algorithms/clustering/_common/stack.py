"""A server with one model a cluster: `state.params` and `state.model_state` have the clusters as their first axis."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.clustering._common.recovery import ClusterOf, Recovery

UNLABELLED = -1


def stacked(base: fj.Method, first_models: Callable[[fj.Setup], fj.Model], cluster_of: ClusterOf) -> fj.Method:
    """`base`, with a model and a server's optimiser for each cluster, and no global model.

    Its server needs `inbox.by_cluster`. The metric "clusters" counts those that had replies.

    Args:
        base: The method that each cluster follows, from `averaging`.
        first_models: `(setup) ->` the stack.
        cluster_of: `(state, client) ->` the cluster whose model the client predicts with.
    """

    def server_model(setup: fj.Setup) -> tuple[fj.PyTree, fj.PyTree]:
        models = first_models(setup)
        return models.params, models.model_state

    def start_optimizers(setup: fj.Setup) -> fj.PyTree:
        start = base.server_state["optimizer"]
        return jax.vmap(lambda params: start(setup.replace(params=params)))(first_models(setup).params)

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        def update(own: fj.PyTree, combined: fj.Reply, has_replies: jax.Array) -> fj.PyTree:
            return trees.select(has_replies, updated(base, own, state, inbox.replace(combined=combined)), own)

        heard = inbox.cluster_weights > 0
        state = with_trained(state, jax.vmap(update)(trained(state), inbox.by_cluster, heard))
        return state.with_metrics(clusters=heard.sum())

    def personal_model(state: fj.State, client: fj.Client) -> fj.PyTree:
        return base.task.join(trees.take(state.model, cluster_of(state, client)))

    return base.extend(
        server_model=server_model,
        server_state={"optimizer": start_optimizers},
        metrics=("clusters",),
        server_update=server_update,
        global_model=lambda state: None,
        personal_model=personal_model,
        report=Recovery(base, cluster_of),
    )


def copies(count: int) -> Callable[[fj.Setup], fj.Model]:
    """The first models of clusters that all start from the task's."""
    return lambda setup: jax.tree.map(lambda leaf: jax.lax.broadcast(leaf, (count,)), setup.model)


def label_of(state: fj.State, client: fj.Client) -> jax.Array:
    """The client's cluster in the server's "labels"."""
    return trees.take(state.server["labels"], client.id)


def labelled_model(state: fj.State, client: fj.Client) -> fj.Message:
    """The message of a server that knows each client's cluster: that model alone."""
    return {**trees.take(state.model, jnp.maximum(label_of(state, client), 0))}


def trained(state: fj.State) -> dict[str, fj.PyTree]:
    """What a server's update changes: the model and its optimiser."""
    return {**state.model, "optimizer": state.server["optimizer"]}


def with_trained(state: fj.State, parts: dict[str, fj.PyTree]) -> fj.State:
    return state.with_model(fj.Model.of(parts)).with_server(optimizer=parts["optimizer"])


def updated(base: fj.Method, own: dict[str, fj.PyTree], state: fj.State, inbox: fj.Inbox) -> dict[str, fj.PyTree]:
    """One model and its optimiser after the server's update of `base`."""
    return trees.cast_like(trained(base.server_update(with_trained(state, own), inbox)), own)
