"""k-FED on a federation's examples, with no model: one message up from each device, and one down."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.clustering.kfed.kmeans import Centres, choose_anchors, local_centres, means_of, nearest
from fedjax_lib.core.base.compiling import Program
from fedjax_lib.core.base.randomness import as_key
from fedjax_lib.core.data import require_federation
from fedjax_lib.core.placement.devices import Devices, Execution, place_data, resolve_execution
from fedjax_lib.core.placement.map_clients import Results, map_clients
from fedjax_lib.core.step import views

Points = Callable[[fj.Batch], jax.Array]
"""From a batch to what is clustered, with one row an example."""


class OneShot(NamedTuple):
    """What `one_shot_clustering` finds.

    Attributes:
        labels: The global cluster of each training example, in the order of `data.train`.
        centres: The mean of each global cluster, from the local ones weighted by their sizes.
        anchors: What `label_late_device` needs.
        bytes_up: The centres and their sizes, of all devices.
        bytes_down: The labels of those centres.
    """

    labels: np.ndarray
    centres: jax.Array
    anchors: jax.Array
    bytes_up: int
    bytes_down: int


def inputs(batch: fj.Batch) -> jax.Array:
    """The usual points: `batch["x"]` as the model sees it."""
    if "x" not in batch or not trees.is_float(batch["x"]):
        raise fj.UsageError(
            'points must be given: by default k-FED clusters batch["x"], and that holds no real numbers.'
        )
    return batch["x"]


def one_shot_clustering(
    data: fj.FederatedData,
    clusters: int,
    local_clusters: int | Sequence[int],
    *,
    key: fj.Key,
    refine: bool = False,
    points: Points = inputs,
    devices: Devices = None,
    chunk_width: int = 1,
) -> OneShot:
    """Cluster all training examples. An example takes the label of the anchor nearest to its device's centre.

    Held-out clients are late devices: they are labelled, and move neither the anchors nor the centres.

    Args:
        data: The federation.
        clusters: The number of global clusters.
        local_clusters: The number on each device, or a list with one for each. The theory wants at most the square
            root of `clusters`.
        key: For k-means++.
        refine: See `choose_anchors`.
        points: From a batch to what is clustered, such as a network's features.
        devices: The JAX devices that share the clients, or how many of them. By default, all.
        chunk_width: Clients that run side by side on each of those.
    """
    require_federation(data)
    if data.storage == "host":
        raise fj.UsageError("data must be on the devices. For data on the host, call local_centres and choose_anchors.")
    if np.shape(local_clusters) not in ((), (data.num_clients,)):
        raise fj.UsageError(f"local_clusters must be one number, or one for each of the {data.num_clients} clients.")
    for count in np.unique(local_clusters):
        check_counts(clusters, count.item())
    counts = np.broadcast_to(np.asarray(local_clusters, np.int32), data.num_clients)
    sizes = np.asarray(data.train.size_of(jnp.arange(data.num_clients)))
    require_centres(clusters, int(np.minimum(counts, sizes)[: data.participants].sum()))

    execution = resolve_execution(data, devices, chunk_width, data.num_clients)
    settings = clusters, int(counts.max()), refine, points, execution
    labels, centres, anchors, received = _cluster(*settings, place_data(data, execution), counts, as_key(key))
    if not trees.all_finite(received):
        raise fj.UsageError("data has examples that are not finite. Remove them, or fill them in.")
    own_rows = np.arange(data.train.largest) < sizes[:, None]
    sent = int(np.count_nonzero(received.sizes))
    each_centre = trees.size_in_bytes(received) // received.sizes.size
    return OneShot(np.asarray(labels)[own_rows], centres, anchors, sent * each_centre, sent * labels.dtype.itemsize)


@partial(jax.jit, static_argnums=2)
def label_late_device(anchors: jax.Array, points: jax.Array, local_clusters: int, key: fj.Key) -> jax.Array:
    """The global cluster of each point of a device that missed the exchange. Nothing else changes."""
    points = points.reshape(len(points), -1)
    centres = local_centres(points, local_clusters, key)
    return nearest(centres.means, anchors)[centres.labels(points)]


def client_centres(
    client: fj.Client, points: Points, count: int, used: jax.Array | None = None
) -> tuple[Centres, jax.Array]:
    """A client's centres, and its points, which are padded to the largest client's."""
    places = jnp.arange(client.data.train.largest)
    mask = places < client.size
    own = points({**views.prepared(client, views.stored(client, jnp.where(mask, places, 0))), "mask": mask})
    own = own.reshape(len(mask), -1)
    return local_centres(own, count, fj.derive(client.key, fj.Purpose.METHOD), mask=mask, used=used), own


def check_counts(clusters: int, local_clusters: int) -> None:
    checks.count("clusters", clusters)
    checks.count("local_clusters", local_clusters)
    if local_clusters > clusters:
        raise fj.UsageError(f"local_clusters must be at most the {clusters} global clusters; got {local_clusters}.")


def require_centres(clusters: int, centres: int) -> None:
    if centres < clusters:
        raise fj.UsageError(
            f"clusters must be at most the {centres} centres that the clients can send; got {clusters}."
        )


@partial(Program, static_argnums=range(5))
def _cluster(
    clusters: int,
    most: int,
    refine: bool,
    points: Points,
    execution: Execution,
    data: fj.FederatedData,
    counts: jax.Array,
    key: fj.Key,
) -> tuple[jax.Array, jax.Array, jax.Array, Centres]:
    def visit(member: tuple[jax.Array, ...], state: fj.State, data: fj.FederatedData, chunked: bool) -> Results:
        index, count, key = member
        client = fj.Client(index, key, state.round, {}, data, chunked=chunked)
        centres, own = client_centres(client, points, most, count)
        return Results(stacked=(centres, centres.labels(own)))

    clients = jnp.arange(data.num_clients)
    nothing = fj.State(None, None, {}, {}, jnp.zeros((), jnp.int32), {})
    members = clients, counts, jax.vmap(partial(fj.derive, key, fj.Purpose.CLIENTS))(clients)
    sizes = data.train.size_of(clients)
    homes = data.homes(clients)
    received, local_labels = map_clients(visit, members, sizes, homes, nothing, data, execution).stacked

    in_time = received._replace(sizes=received.sizes * (clients < data.participants)[:, None])
    anchors = choose_anchors(in_time, clusters, refine=refine)
    labels = nearest(received.means, anchors)
    weights = in_time.sizes.reshape(-1, 1) * (labels.reshape(-1, 1) == jnp.arange(clusters))
    centres = means_of(received.means.reshape(labels.size, -1), weights, anchors).means
    return jnp.take_along_axis(labels, local_labels, axis=1), centres, anchors, received
