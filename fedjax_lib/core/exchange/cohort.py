"""A round's input: who takes part, how much they train, and what goes wrong."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.randomness import Purpose, as_key, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Count, Key, Record, Scalar, static
from fedjax_lib.core.data import FederatedData, require_federation
from fedjax_lib.core.exchange.sampling import SCHEDULE, Draw, Law, Sampler, Sampling, Scorable, everyone
from fedjax_lib.core.placement.chunk_width import choose_width
from fedjax_lib.core.placement.devices import Devices, Execution, place_data, resolve_execution
from fedjax_lib.core.step.client import Work
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError

Amount = int | Sequence[int] | np.ndarray | jax.Array | None
"""Epochs or steps: one number for all clients, or one for each."""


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


class OwnWork(Record):
    """The epochs or the steps of every client."""

    amounts: jax.Array
    in_epochs: bool = static()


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
        own_work: Each client's epochs or steps, where they differ. `work` then has the most of them.
        records_members: Whether the round gives a record of each member.
        is_pooled: Whether its one client stands for the server, which trains by itself.
        places: For a part of a cohort, the size of the whole.
        earlier_draws: For a part, how often each member appears before its place in the whole.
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
    own_work: OwnWork | None = None
    records_members: bool = static(default=False)
    is_pooled: bool = static(default=False)
    places: int | None = static(default=None)
    earlier_draws: jax.Array | None = None

    @property
    def size(self) -> int:
        return self.clients.shape[-1]

    def redraw(self, sampler: Sampler, state: State, algorithm: Scorable | None = None) -> "Cohort":
        """A cohort like this one, of the clients that `sampler` draws for the round `state` is about to play.

        A sampler that scores clients needs the `algorithm`.
        """
        size = sampler.cohort_size(self.size, self.data.participants)
        data = self.data.at(state.round)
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

    def with_width(self, task: Task) -> "Cohort":
        """The cohort with its chunk width decided."""
        width = choose_width(task, self.data, self.work.rows(self.data.train), self.execution, self.size)
        return self.replace(execution=dataclasses.replace(self.execution, chunk_width=width))

    def part(self, places: jax.Array) -> "Cohort":
        """The members in some of its places, who draw what they would in the whole. One reply is its quorum."""
        clients, present, draws = trees.take((self.clients, self.present, self._draws()), places)
        return self.replace(clients=clients, present=present, earlier_draws=draws, places=self.size, quorum=1)

    def only(self, chosen: jax.Array) -> "Cohort":
        """The cohort from which all members but the `chosen` are absent."""
        return self.replace(present=self.present & chosen)

    def pooled(self, round_index: jax.Array, data: FederatedData | None = None) -> "Cohort":
        """A cohort of one client that holds everyone's examples, or `data`. It is present if this meets its quorum."""
        return Cohort(
            data=data or self.data.pooled(),
            clients=jnp.zeros(1, jnp.int32),
            present=self.participation(round_index).responds.sum(keepdims=True) >= self.quorum,
            key=self.key,
            faults=None,
            work=self.work,
            quorum=1,
            drawn_by="hand",
            repeats=False,
            execution=Execution(chunk_width=1),
            is_pooled=True,
        )

    def server_key(self, round_index: jax.Array) -> Key:
        """The server's key for a round."""
        return derive(self.key, Purpose.SERVER, round_index)

    def participation(self, round_index: jax.Array, every_place: bool = False) -> Participation:
        """Who does what. Every draw depends on the key, the round, the client and which of its draws this is.

        With `every_place`, the clients who hold the empty places are asked too, and so are those without examples.
        """
        keys = jax.vmap(partial(derive, self.key, Purpose.CLIENTS, round_index))(self.clients, self._draws())
        sizes = self.data.train.size_of(self.clients)
        asked = self.present & (sizes > 0) & (self.clients >= 0) & (self.clients < self.data.participants)
        asked = jnp.ones_like(asked) if every_place else asked
        steps, unit = self._steps(sizes)
        responds = asked
        straggles = jnp.zeros_like(asked)
        if self.faults is not None:
            luck = jax.vmap(lambda key: jax.random.uniform(derive(key, Purpose.FAULTS), (3,), jnp.float32))(keys)
            responds = asked & (luck[:, 0] >= self.faults.dropouts)
            straggles = responds & (luck[:, 1] < self.faults.stragglers)
            units_done = 1 + (luck[:, 2] * (steps // jnp.maximum(unit, 1) - 1)).astype(jnp.int32)
            steps = jnp.where(straggles, units_done * unit, steps)
            responds &= ~(straggles & self.faults.drop_stragglers)
        return Participation(self.clients, keys, jnp.where(responds, steps, 0), asked, responds, straggles)

    def _steps(self, sizes: jax.Array) -> tuple[jax.Array, Count]:
        """The steps that each member is to take, and the unit in which a straggler falls short of them."""
        steps = self.work.total_steps(self.data.train, sizes)
        epoch = self.work.batches_per_epoch(self.data.train, sizes)
        if self.own_work is None:
            return steps, epoch if (self.work.epochs or 1) > 1 else 1
        own = trees.take(self.own_work.amounts, self.clients)
        if self.own_work.in_epochs:
            return jnp.minimum(steps, own * epoch), jnp.where(own > 1, epoch, 1)
        return jnp.minimum(steps, own), 1

    def _draws(self) -> jax.Array:
        if self.earlier_draws is not None:
            return self.earlier_draws
        return _earlier_draws(self.clients, self.present) if self.repeats else jnp.zeros_like(self.clients)


def make_cohort(
    data: FederatedData,
    clients: Sequence[int] | ArrayLike,
    *,
    key: Key,
    batch_size: int | None = None,
    epochs: Amount = None,
    steps: Amount = None,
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
        epochs: Passes over a client's examples; one if neither this nor `steps` is given. Or one number a client.
        steps: Steps for every client, whatever its size, or one number a client. It is reshuffled after each pass.
        faults: Drop-outs and stragglers.
        quorum: The fewest usable replies with which a round counts.
        devices: The devices that share the clients, or how many of them. None is all. Sharded data brings its own.
        chunk_width: Clients that run side by side on a device. By default it suits the model and the device.
    """
    require_federation(data)
    drawn_by = "hand"
    repeats = False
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
    most_epochs, own_epochs = _most_and_own("epochs", epochs, data)
    most_steps, own_steps = _most_and_own("steps", steps, data)
    execution = resolve_execution(data, devices, chunk_width, len(ids))
    return Cohort(
        data=place_data(data, execution),
        clients=ids,
        present=ids >= 0,
        key=as_key(key),
        faults=faults,
        work=Work(batch_size, most_epochs, most_steps),
        quorum=quorum,
        drawn_by=drawn_by,
        repeats=repeats,
        execution=execution,
        own_work=own_epochs or own_steps,
    )


def _most_and_own(name: str, amount: Amount, data: FederatedData) -> tuple[int | None, OwnWork | None]:
    if amount is None or np.ndim(amount) == 0:
        return cast(int | None, amount), None
    if checks.is_traced(amount):
        raise UsageError(f"{name} decide the length of a loop, so they cannot be traced.")
    amounts = np.asarray(amount)
    if amounts.shape != (data.num_clients,) or amounts.dtype.kind not in "iu" or amounts.min() < 1:
        raise UsageError(
            f"{name} must be a whole number, at least 1, or one for each of the {data.num_clients} clients; "
            f"got {amount!r:.60}."
        )
    return int(amounts.max()), OwnWork(jnp.asarray(amounts, jnp.int32), in_epochs=name == "epochs")


def _as_ids(clients: Sequence[int] | ArrayLike) -> jax.Array:
    return jnp.asarray(clients).astype(jnp.int32)


def _earlier_draws(clients: jax.Array, present: jax.Array) -> jax.Array:
    """How often each member already appears before its own place."""
    clients = jnp.where(present, clients, -1)
    order = jnp.argsort(clients, stable=True)
    ranks = jnp.arange(len(order)) - jnp.searchsorted(clients[order], clients[order])
    return jnp.zeros_like(clients).at[order].set(ranks.astype(clients.dtype), unique_indices=True)
