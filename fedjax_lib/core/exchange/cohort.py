"""A round's input: who takes part, how much they train, and what goes wrong."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.randomness import Purpose, as_key, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key, Record, Scalar, static
from fedjax_lib.core.data import FederatedData, require_federation
from fedjax_lib.core.exchange.sampling import SCHEDULE, Draw, Law, Sampler, Sampling, everyone
from fedjax_lib.core.placement.devices import Devices, Execution, place_data, resolve_execution
from fedjax_lib.core.step.client import Work
from fedjax_lib.errors import UsageError


class Faults(Record):
    """What can go wrong with a sampled client, independently in each round.

    Attributes:
        dropouts: The chance that it receives the model and never replies.
        stragglers: The chance that it does only part of its work: of `E > 1` epochs, a number drawn
            uniformly from 1 to `E - 1`; otherwise likewise of its steps, and at least one.
        drop_stragglers: Whether the server does without a straggler's partial work.
    """

    dropouts: Scalar = 0.0
    stragglers: Scalar = 0.0
    drop_stragglers: bool = static(default=False)


class Participation(Record):
    """A cohort's members in one round: their keys, their steps, and whether they are asked and answer."""

    clients: jax.Array
    keys: Key
    steps: jax.Array
    asked: jax.Array
    responds: jax.Array
    straggles: jax.Array


class Cohort(Record):
    """The clients of one round. It refers to the data and copies none of it. `make_cohort` builds one.

    Attributes:
        data: The federation.
        clients: Their ids.
        present: False on places that hold no client.
        key: The source of the round's randomness, together with the round's index.
        faults: Drop-outs and stragglers, if any.
        work: Batch size, and epochs or steps.
        quorum: A round with fewer usable replies changes nothing.
        drawn_by: The name of the sampler, or "hand".
        repeats: Whether a client may appear twice.
        execution: The devices, and how many clients run side by side on each.
        law: The sampler's law.
        drawn: The round for which the sampler drew, and the ids that it drew.
    """

    data: FederatedData
    clients: jax.Array
    present: jax.Array
    key: Key
    faults: Faults | None
    work: Work = static()
    quorum: int = static()
    drawn_by: str = static()
    repeats: bool = static()
    execution: Execution = static()
    law: Law = static(default=SCHEDULE)
    drawn: tuple[jax.Array, jax.Array] | None = None

    @property
    def size(self) -> int:
        return self.clients.shape[-1]

    def redraw(self, sampler: Sampler, state: State, algorithm: Any = None) -> "Cohort":
        """A cohort like this one, of the clients that `sampler` draws for the round `state` is about to play.

        A sampler that scores clients needs the `algorithm`.
        """
        size, data = sampler.cohort_size(self.size, self.data.participants), self.data.at(state.round)
        key = derive(self.key, Purpose.SAMPLING, state.round)
        drawn = sampler.draw(Sampling(key, state, data, size, algorithm, self.execution))
        clients, present = drawn if isinstance(drawn, Draw) else (drawn, jnp.ones(size, bool))
        clients = _as_ids(clients)
        if clients.shape != (size,):
            raise UsageError(f"The sampler {sampler.name!r} must return {size} ids; got shape {clients.shape}.")
        origin = {"drawn_by": sampler.name, "law": sampler.law, "drawn": (state.round, clients)}
        return self.replace(clients=clients, present=present, repeats=sampler.repeats, **origin)

    def is_fresh(self, round_index: jax.Array) -> jax.Array:
        """Whether these are the clients that were drawn for this very round. Only then do they follow `law`."""
        if self.drawn is None or self.drawn[1].shape != self.clients.shape:
            return jnp.zeros((), bool)
        return (self.drawn[0] == round_index) & (self.drawn[1] == self.clients).all()

    def pooled(self, round_index: jax.Array) -> "Cohort":
        """A cohort of one client that holds everyone's examples. It is present if this one meets its quorum."""
        present = self.participation(round_index).responds.sum(keepdims=True) >= self.quorum
        clients, execution = jnp.zeros(1, jnp.int32), Execution(chunk_width=1)
        return Cohort(self.data.pooled(), clients, present, self.key, None, self.work, 1, "hand", False, execution)

    def server_key(self, round_index: jax.Array) -> Key:
        """The server's key for a round."""
        return derive(self.key, Purpose.SERVER, round_index)

    def participation(self, round_index: jax.Array, every_place: bool = False) -> Participation:
        """Who does what. Every draw depends on the key, the round, the client and which of its draws this is.

        With `every_place`, the clients who hold the empty places are asked too, and so are those without examples.
        """
        train, work = self.data.train, self.work
        draws = _earlier_draws(self.clients, self.present) if self.repeats else jnp.zeros_like(self.clients)
        keys = jax.vmap(lambda *who: derive(self.key, Purpose.CLIENTS, round_index, *who))(self.clients, draws)
        sizes = train.size_of(self.clients)
        asked = self.present & (sizes > 0) & (self.clients >= 0) & (self.clients < self.data.participants)
        asked = jnp.ones_like(asked) if every_place else asked
        steps, responds, straggles = work.total_steps(train, sizes), asked, jnp.zeros_like(asked)
        if self.faults is not None:
            luck = jax.vmap(lambda key: jax.random.uniform(derive(key, Purpose.FAULTS), (3,), jnp.float32))(keys)
            responds = asked & (luck[:, 0] >= self.faults.dropouts)
            straggles = responds & (luck[:, 1] < self.faults.stragglers)
            unit = work.batches_per_epoch(train, sizes) if (work.epochs or 1) > 1 else 1
            units_done = 1 + (luck[:, 2] * (steps // jnp.maximum(unit, 1) - 1)).astype(jnp.int32)
            steps = jnp.where(straggles, units_done * unit, steps)
            responds &= ~(straggles & self.faults.drop_stragglers)
        return Participation(self.clients, keys, jnp.where(responds, steps, 0), asked, responds, straggles)


def make_cohort(
    data: FederatedData,
    clients: Sequence[int] | Any,
    *,
    key: Key,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    faults: Faults | None = None,
    quorum: int = 1,
    devices: Devices = 1,
    chunk_width: int | None = None,
) -> Cohort:
    """The cohort of the given clients, for `algorithm.round`. It can be called inside `jax.jit`.

    Args:
        data: The federation.
        clients: The clients' ids.
        key: The source of shuffles, dropout masks and faults. The round's index is folded in.
        batch_size: Examples a step. None is all of a client's examples.
        epochs: Passes over a client's examples; one if neither this nor `steps` is given.
        steps: Steps for every client, whatever its size. It is reshuffled after each pass.
        faults: Drop-outs and stragglers.
        quorum: The fewest usable replies with which a round counts.
        devices: The devices that share the clients, or how many of them. None is all. Sharded data brings its own.
        chunk_width: Clients that run side by side on a device. By default it suits the model and the device.
    """
    require_federation(data)
    drawn_by, repeats = "hand", False
    if not checks.is_traced(clients):
        given = np.asarray(clients)
        if given.size and (given.dtype.kind not in "iu" or given.min() < 0 or given.max() >= data.participants):
            raise UsageError(f"clients must be whole numbers from 0 to {data.participants - 1}; got {clients}.")
        repeats = np.unique(given).size < given.size
        if given.size == data.participants and not repeats:
            drawn_by = everyone().name
        clients = given if given.size else [-1]
    ids = _as_ids(clients)
    if ids.ndim != 1:
        raise UsageError(f"clients must be a flat list of ids; got shape {ids.shape}.")
    checks.count("quorum", quorum)
    if quorum > len(ids):
        raise UsageError(f"A quorum of {quorum} can never be met by a cohort of {len(ids)}. Lower the quorum.")
    if faults is not None:
        checks.number("dropouts", faults.dropouts, at_least=0, at_most=1)
        checks.number("stragglers", faults.stragglers, at_least=0, at_most=1)
    work, execution = Work(batch_size, epochs, steps), resolve_execution(data, devices, chunk_width, len(ids))
    data = place_data(data, execution)
    return Cohort(data, ids, ids >= 0, as_key(key), faults, work, quorum, drawn_by, repeats, execution)


def _as_ids(clients: Any) -> jax.Array:
    return jnp.asarray(clients).astype(jnp.int32)


def _earlier_draws(clients: jax.Array, present: jax.Array) -> jax.Array:
    """How often each member already appears before its own place."""
    clients = jnp.where(present, clients, -1)
    order = jnp.argsort(clients, stable=True)
    ranks = jnp.arange(len(order)) - jnp.searchsorted(clients[order], clients[order])
    return jnp.zeros_like(clients).at[order].set(ranks.astype(clients.dtype), unique_indices=True)
