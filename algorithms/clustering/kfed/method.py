"""k-FED. Dennis, Li and Smith, Heterogeneity for the Win: One-Shot Federated Clustering, arXiv 2103.00697."""

from functools import partial
from typing import Literal, Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.clustering._common.stack import UNLABELLED, copies, label_of, labelled_model, stacked
from fedjax_lib.algorithms.clustering.kfed.kmeans import Centres, choose_anchors, nearest
from fedjax_lib.algorithms.clustering.kfed.one_shot import Points, check_counts, client_centres, inputs, require_centres


@fj.tunable("learning_rate")
def kfed(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    clusters: int = 2,
    local_clusters: int = 1,
    refine: bool = False,
    survey: Literal["everyone", "cohort"] = "everyone",
    points: Points = inputs,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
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
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)

    def no_anchors(setup: fj.Setup) -> jax.Array:
        if survey == "everyone" and setup.data.storage == "host":
            raise fj.UsageError("survey='everyone' needs the data on the devices. Set survey='cohort' to stream it.")
        require_centres(clusters, setup.data.population * local_clusters)
        return jnp.zeros((clusters, points(setup.data.sample()).size))

    def main_cluster(centres: Centres, anchors: jax.Array) -> jax.Array:
        examples = jnp.zeros(clusters, jnp.int32).at[nearest(centres.means, anchors)].add(centres.sizes)
        return jnp.argmax(examples).astype(jnp.int32)

    def cluster_of(state: fj.State, client: fj.Client) -> jax.Array:
        def as_late(_: jax.Array) -> jax.Array:
            return main_cluster(client_centres(client, points, local_clusters)[0], state.server["anchors"])

        known = label_of(state, client)
        return fj.when(known == UNLABELLED, as_late, known)

    def send_centres(message: fj.PyTree, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        centres = client_centres(client, points, local_clusters)[0]
        wire_bytes = jnp.count_nonzero(centres.sizes) * (trees.size_in_bytes(centres) // local_clusters)
        return fj.Reply(statistics=centres, wire_bytes=wire_bytes), {}

    def label(late: jax.Array, round: fj.Round, state: fj.State) -> fj.State:
        """The state once the `late` members, or at first everyone, have sent their centres."""
        known = state.server["anchored"]
        asked = round.cohort.only(late)
        asked = _with_everyone(asked, ~known) if survey == "everyone" else asked
        require_centres(clusters, asked.size * local_clusters)
        uplink = [transform for transform in round.method.channel.uplink if fj.Role.STATISTICS in transform.covers]
        surveying = round.with_cohort(asked).extend(channel=fj.Channel("uniform", uplink=uplink, keep_replies=True))
        inbox = surveying.ask(state, send_centres, required=False)
        round.record(dropouts=inbox.counts["dropouts"], rejected=inbox.counts["rejected"])  # They will not train.

        received = inbox.rows.statistics
        anchors = jnp.where(known, state.server["anchors"], choose_anchors(received, clusters, refine=refine))
        labels = trees.put(state.server["labels"], inbox.repliers, jax.vmap(main_cluster, (0, None))(received, anchors))
        found = state.with_server(labels=labels, anchors=anchors, anchored=jnp.ones((), bool))
        return trees.select(known | (jnp.count_nonzero(received.sizes) >= clusters), found, state)

    def play(round: fj.Round, state: fj.State) -> fj.State:
        def labelled(state: fj.State) -> jax.Array:
            return trees.take(state.server["labels"], round.cohort.clients) != UNLABELLED

        late = round.members.asked & ~labelled(state)
        state = round.when(late.any(), partial(label, late), state)
        return round.with_cohort(round.cohort.only(labelled(state))).train(state)

    def membership(state: fj.State, client: fj.Client, reply: fj.Reply) -> jax.Array:
        return jax.nn.one_hot(label_of(state, client), clusters)

    stack = stacked(base, copies(clusters), cluster_of)
    return stack.extend(
        server_state={
            "labels": lambda setup: jnp.full(setup.data.num_clients, UNLABELLED, jnp.int32),
            "anchors": no_anchors,
            "anchored": lambda _: jnp.zeros((), bool),
        },
        uploads=(fj.Role.STATISTICS,),
        channel=base.channel.replace(membership=membership),
        send=labelled_model,
        play=play,
    ).build("kfed")


def _with_everyone(cohort: fj.Cohort, all_present: jax.Array) -> fj.Cohort:
    """A cohort with a place for every client, of whom those of `cohort` are present, or else all."""
    count = cohort.data.participants
    present = trees.put(jnp.full(count, all_present), jnp.where(cohort.present, cohort.clients, count), True)
    return cohort.replace(clients=jnp.arange(count, dtype=jnp.int32), present=present, repeats=False)
