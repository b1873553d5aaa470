"""FedBuff. Nguyen et al., Federated Learning with Buffered Asynchronous Aggregation, arXiv 2106.06639."""

import dataclasses
from typing import Literal, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_lib as fj
from fedjax_lib import checks, samplers, trees
from fedjax_lib.algorithms.topologies.fedbuff.clock import Pending, Timetable, timetable
from fedjax_lib.core.exchange.sampling import SCHEDULE
from fedjax_lib.networks.devices import durations

_CONCURRENCY = 30
_BUFFER_SIZE = 10


class Uploads(NamedTuple):
    """What each client in flight will deliver, whether that is usable, and its bytes."""

    delta: fj.PyTree
    model_state: fj.PyTree
    usable: jax.Array
    size: jax.Array


@fj.tunable("learning_rate", server_learning_rate="log:0.1:3")
def fedbuff(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    concurrency: int | None = None,
    buffer_size: int | None = None,
    staleness_exponent: fj.Scalar = 0.5,
    refill: Literal["arrival", "flush"] = "arrival",
    turn_seconds: fj.Scalar = 1.0,
    spread: fj.Scalar = 1.0,
    seed: int = 0,
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Clients train at their own pace, and the server steps whenever a buffer of their changes is full.

        w <- w + server_lr (1/K) sum_{k in buffer} delta_k / (1 + staleness_k)^a

    A client's staleness is the number of steps that the server has taken since it sent the model. A round is one
    buffer, and the metric "seconds" is how long that took to fill, with the turns of `networks.heavy_tailed`. Its
    "arrivals" and "staleness" are the buffer's; its replies, steps and loss are of the clients that it dispatched.
    `state.server["participation"]` counts each client's arrivals. They are no random sample, as fast clients come more
    often. A lost or rejected change takes its place in the buffer, and is left out of the sum and of `K`.

    Travels: the model down at dispatch; its change up at arrival.
    Clients keep: nothing.
    Server holds: the model and the buffer. The simulator also holds every change that is in flight.
    Departures: the durations are ours. A client that has delivered is not dispatched again before the server's next
        step, so with fewer than `concurrency + buffer_size - 1` clients some slots wait for that.

    Args:
        concurrency: How many clients train at a time. By default 30, or all if they are fewer.
        buffer_size: The arrivals `K` of a server's step. By default 10, or `concurrency` if that is less.
        staleness_exponent: The `a` by which stale changes are damped.
        refill: A freed slot gets a new client on "arrival", or at the next "flush" of the buffer.
        turn_seconds: The mean turn of the median client, from dispatch to arrival.
        spread: The deviation of the logarithm of a client's mean turn. Each turn is exponential about that mean.
        seed: Decides which clients are slow.
    """
    for name, count in {"concurrency": concurrency, "buffer_size": buffer_size}.items():
        if count is not None:
            checks.count(name, count)
    checks.number("staleness_exponent", staleness_exponent, at_least=0)
    checks.choice("refill", refill, ("arrival", "flush"))
    checks.number("turn_seconds", turn_seconds, above=0)
    checks.number("spread", spread, at_least=0)
    checks.count("seed", seed, at_least=0)
    base = fj.averaging(task, learning_rate, weighting="uniform", **options)

    def sizes(clients: int) -> tuple[int, int, int]:
        """The slots, the buffer's size, and the arrivals of a buffer whose slot is refilled before the step."""
        slots = concurrency or min(_CONCURRENCY, clients)
        size = buffer_size or min(_BUFFER_SIZE, slots)
        for name, count in {"concurrency": slots, "buffer_size": size}.items():
            if count > clients:
                raise fj.UsageError(f"{name} must be at most the {clients} clients; got {count}.")
        if refill == "flush" and size > slots:
            raise fj.UsageError(
                f"buffer_size must be at most the concurrency, {slots}, to refill at flush; got {size}."
            )
        return slots, size, (size - 1) * (refill == "arrival")

    def places(clients: int) -> int:
        """Among so many clients, enough are idle for a round's dispatches."""
        slots, _, refills = sizes(clients)
        return min(slots + refills, clients)

    def no_uploads(setup: fj.Setup) -> Uploads:
        blank = Uploads(setup.params, setup.model_state, jnp.zeros((), bool), jnp.zeros((), jnp.uint32))
        return jax.tree.map(lambda leaf: jnp.zeros((places(setup.data.participants), *leaf.shape), leaf.dtype), blank)

    def play(round: fj.Round, state: fj.State) -> fj.State:
        slots, size, refills = sizes(round.cohort.data.participants)
        if round.cohort.quorum > size:
            raise fj.UsageError(
                f"A quorum of {round.cohort.quorum} can never be met by a buffer of {size}. Lower the quorum."
            )
        members = round.members
        version = state.server["version"]
        turns = turn_seconds * durations(members.clients, members.keys, spread, seed)
        events = timetable(state.server["flights"], members, turns, version, slots, size, refills)
        uploads = _dispatch(round.without_traffic("up"), state, events)
        # Time stands still in a round that dispatches nobody, or that diverges.
        passes = (events.rows != fj.NOBODY).any() & ((round.counts["replies"] > 0) | (round.counts["rejected"] == 0))
        round.require(passes)

        buffer = trees.take(uploads, events.arrivals)
        came = passes & (events.arrivals != fj.NOBODY)
        usable = came & buffer.usable
        staleness = usable * (version - events.arrived.versions)
        round.transmit("up", buffer.size, came)
        round.record(
            seconds=passes * events.seconds,
            arrivals=came.sum(),
            staleness=trees.safe_divide(staleness.sum(), usable.sum()),
            max_staleness=staleness.max(),
        )
        combined = _damped_mean(buffer, usable * (1.0 + staleness) ** -staleness_exponent, usable.sum())
        stepped = round.update(state, round.as_inbox(combined)).with_server(version=version + 1)
        proposed = trees.select(usable.sum() >= round.cohort.quorum, stepped, state).with_server(
            flights=events.after,
            uploads=state.server["uploads"]._replace(usable=uploads.usable, size=uploads.size),
            participation=state.server["participation"].at[events.arrived.clients].add(came, mode="drop"),
        )
        # The changes went into free rows, so they may stay whatever becomes of the round, and are never copied.
        after = round.commit(proposed)
        uploads = after.server["uploads"]._replace(delta=uploads.delta, model_state=uploads.model_state)
        return after.with_server(uploads=uploads).with_metrics(applied=after.server["version"] > version)

    name = f"dispatch(concurrency={concurrency}, buffer_size={buffer_size}, refill={refill})"
    algorithm = base.extend(
        server_state={
            "version": lambda setup: setup.round,
            "flights": lambda setup: Pending.empty(places(setup.data.participants)),
            "uploads": no_uploads,
            "participation": lambda setup: jnp.zeros(setup.data.participants, jnp.int32),
        },
        metrics=("seconds", "arrivals", "staleness", "max_staleness"),
        channel=base.channel.keeping().having(fj.Trait.BUFFERS_REPLIES),
        play=play,
        sampler=dataclasses.replace(samplers.uniform(), name=name, size=places, law=SCHEDULE),
        report=_participation,
    ).build("fedbuff")
    if algorithm.method.uploads != {fj.Role.DELTA}:
        raise fj.UsageError("terms must upload nothing of their own: the buffer holds only changes of the model.")
    return algorithm


def _dispatch(round: fj.Round, state: fj.State, events: Timetable) -> Uploads:
    """Train all who are sent this version of the model, a buffer's worth at a time, and hold what they will send."""
    cohort = round.cohort
    width = len(events.arrivals)
    groups = -(-cohort.size // width)
    queue, contacted, rows = (
        jnp.pad(column, (0, groups * width - cohort.size)).reshape(groups, width)
        for column in (events.queue, events.contacted, events.rows)
    )

    def train(round: fj.Round, index: jax.Array, uploads: Uploads) -> tuple[Uploads, None]:
        group = cohort.replace(clients=queue[index], present=contacted[index], quorum=1)
        inbox = round.with_cohort(group).exchange(state.with_server(uploads=None))
        replied = jnp.where(inbox.usable, rows[index], fj.NOBODY)
        taken = jnp.where(contacted[index], rows[index], fj.NOBODY)
        changes = trees.put((uploads.delta, uploads.model_state), replied, (inbox.rows.delta, inbox.rows.model_state))
        records = trees.put((uploads.usable, uploads.size), taken, (inbox.usable, inbox.reply_bytes))
        return Uploads(*changes, *records), None

    return round.repeat(-(-contacted.sum() // width), groups, train, state.server["uploads"], required=False)[0]


def _damped_mean(buffer: Uploads, damping: jax.Array, count: jax.Array) -> fj.Reply:
    delta = trees.scale(trees.mean_of_rows(buffer.delta, damping), trees.safe_divide(damping.sum(), count))
    return fj.Reply(delta, trees.mean_of_rows(buffer.model_state, damping))


def _participation(state: fj.State, data: fj.FederatedData) -> dict[str, float]:
    counts = np.sort(np.asarray(state.server["participation"])[np.asarray(data.train.sizes)[: data.participants] > 0])
    busiest = counts[-max(1, len(counts) // 10) :].sum() / max(counts.sum(), 1)
    return {"participation_least": counts[0], "participation_most": counts[-1], "participation_top_tenth": busiest}
