"""k-FED. Dennis, Li and Smith, Heterogeneity for the Win: One-Shot Federated Clustering, arXiv 2103.00697."""

import dataclasses
from typing import Any, Literal, Unpack

import jax
import jax.numpy as jnp

from fedjax_lib.algorithms.clustering._common.stack import UNLABELLED, copies, label_of, labelled_model, stacked
from fedjax_lib.algorithms.clustering.kfed.kmeans import Centres, choose_anchors, nearest
from fedjax_lib.algorithms.clustering.kfed.one_shot import Points, check_counts, client_centres, inputs, require_centres
from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Rate
from fedjax_lib.core.exchange.client_side import Memory
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.messages import Channel, Reply, Weighting
from fedjax_lib.core.exchange.roles import Role
from fedjax_lib.core.exchange.server_side import exchange
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import Options, averaging
from fedjax_lib.core.round.method import Method, Setup
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.step.optimizers import DEFAULT_RATE
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError

_FOUND = ("labels", "anchors", "anchored")
_COUNTED = ("bytes_up", "dropouts", "rejected")


@tunable("learning_rate")
def kfed(
    task: Task,
    learning_rate: Rate = DEFAULT_RATE,
    *,
    clusters: int = 2,
    local_clusters: int = 1,
    refine: bool = False,
    survey: Literal["everyone", "cohort"] = "everyone",
    points: Points = inputs,
    weighting: Weighting = "examples",
    **options: Unpack[Options],
) -> Algorithm:
    """Clients are clustered once, by the k-means centres of their inputs, and each cluster then runs FedAvg.

        client:  send the centres of a local k-means
        server:  anchors = one client's centres, then in turn the centre farthest from them
                 label every centre by its nearest anchor

    That exchange opens the first round, and its bytes count. A late client sends its centres when it is first sampled,
    and a new one when it is scored; neither moves an anchor. Targets play no part, and there is no global model.
    `clustering.one_shot_clustering` labels the examples themselves, without training.

    Travels: its cluster's model down; its change up, and once its centres and their sizes.
    Clients keep: nothing.
    Server holds: `clusters` models and anchors, and each client's cluster.
    Departures: a client with several centres joins the cluster that has most of its examples, which is our reading. Its
        k-means starts from k-means++, as in the authors' code.

    Args:
        clusters: The number of global clusters, and of models.
        local_clusters: The centres that each client sends.
        refine: Moves the anchors by Lloyd's algorithm on the centres, as the authors' code does.
        survey: Whose centres the anchors are chosen from: "everyone", or only the first round's "cohort".
        points: From a batch to what is clustered, such as a network's features.
    """
    check_counts(clusters, local_clusters)
    checks.choice("survey", survey, ("everyone", "cohort"))
    base = averaging(task, learning_rate, weighting=weighting, **options)

    def no_anchors(setup: Setup) -> jax.Array:
        if survey == "everyone" and setup.data.storage == "host":
            raise UsageError("survey='everyone' needs the data on the devices. Set survey='cohort' to stream it.")
        require_centres(clusters, setup.data.population * local_clusters)
        return jnp.zeros((clusters, points(setup.data.sample()).size))

    def main_cluster(centres: Centres, anchors: jax.Array) -> jax.Array:
        examples = jnp.zeros(clusters, jnp.int32).at[nearest(centres.means, anchors)].add(centres.sizes)
        return jnp.argmax(examples).astype(jnp.int32)

    def cluster_of(state: State, client: Client) -> jax.Array:
        def as_late(_: jax.Array) -> jax.Array:
            return main_cluster(client_centres(client, points, local_clusters)[0], state.server["anchors"])

        return when(label_of(state, client) == UNLABELLED, as_late, label_of(state, client))

    def send_centres(message: PyTree, client: Client) -> tuple[Reply, Memory]:
        centres = client_centres(client, points, local_clusters)[0]
        wire_bytes = jnp.count_nonzero(centres.sizes) * (trees.size_in_bytes(centres) // local_clusters)
        return Reply(statistics=centres, wire_bytes=wire_bytes), {}

    def label(method: Method, state: State, asked: Cohort) -> tuple[dict[str, PyTree], dict[str, Any]]:
        """The server's findings once `asked` have sent their centres, and what that exchange counted."""
        stages = [stage for stage in method.channel.uplink if Role.STATISTICS in stage.covers]
        channel = Channel("uniform", uplink=stages, keep_replies=True)
        inbox = exchange(state.replace(clients={}), asked, lambda *_: {}, send_centres, channel)
        received, known = inbox.replies.statistics, state.server["anchored"]  # type: ignore[union-attr]
        anchors = jnp.where(known, state.server["anchors"], choose_anchors(received, clusters, refine=refine))
        labels = trees.put(state.server["labels"], inbox.repliers, jax.vmap(main_cluster, (0, None))(received, anchors))
        found = {"labels": labels, "anchors": anchors, "anchored": jnp.ones((), bool)}
        enough = known | (jnp.count_nonzero(received.sizes) >= clusters)
        return trees.select(enough, found, _found(state)), {name: inbox.counts[name] for name in _COUNTED}

    def play(method: Method, state: State, cohort: Cohort) -> State:
        def unlabelled(state: State) -> jax.Array:
            return trees.take(state.server["labels"], cohort.clients) == UNLABELLED

        late = cohort.participation(state.round).asked & unlabelled(state)

        def ask(_: PyTree) -> PyTree:
            asked = cohort.replace(present=late)
            asked = _with_everyone(asked, ~state.server["anchored"]) if survey == "everyone" else asked
            require_centres(clusters, asked.size * local_clusters)
            return label(method, state, asked)

        nothing = trees.zeros_like({name: state.metrics[name] for name in _COUNTED})
        found, counted = when(late.any(), ask, (_found(state), nothing))
        surveyed = state.with_server(**found)
        after = method.play_once(surveyed, cohort.replace(present=cohort.present & ~unlabelled(surveyed)))
        metrics = after.metrics | trees.add({name: after.metrics[name] for name in _COUNTED}, counted)
        metrics["diverged"] |= (metrics["rejected"] > 0) & (metrics["replies"] == 0)
        return after.with_server(**trees.select(metrics["applied"], found, _found(state))).replace(metrics=metrics)

    def membership(state: State, client: Client, reply: Reply) -> jax.Array:
        return jax.nn.one_hot(label_of(state, client), clusters)

    stack = stacked(base, copies(clusters), cluster_of)
    return stack.extend(
        server_state={
            "labels": lambda setup: jnp.full(setup.data.num_clients, UNLABELLED, jnp.int32),
            "anchors": no_anchors,
            "anchored": lambda _: jnp.zeros((), bool),
        },
        uploads=(Role.STATISTICS,),
        channel=dataclasses.replace(base.channel, membership=membership),
        send=labelled_model,
        play=play,
    ).build("kfed")


def _found(state: State) -> dict[str, PyTree]:
    return {name: state.server[name] for name in _FOUND}


def _with_everyone(cohort: Cohort, all_present: jax.Array) -> Cohort:
    """A cohort with a place for every client, of whom those of `cohort` are present, or else all."""
    count = cohort.data.participants
    present = trees.put(jnp.full(count, all_present), jnp.where(cohort.present, cohort.clients, count), True)
    return cohort.replace(clients=jnp.arange(count, dtype=jnp.int32), present=present, repeats=False)
