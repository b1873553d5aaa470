"""The uplink stage by which attackers replace their updates.

An update is a reply's delta, and its auxiliary part where that has the same shapes, as a control variate has. The
rest is sent as it was computed: a negative variance or count of steps would be another attack than the one named.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key, PyTree
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.roles import Payload, Role
from fedjax_lib.core.exchange.uplink import Packet, Position, Uplink
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.method import Method
from fedjax_lib.core.step.client import Client

Forge = Callable[[PyTree, Key], PyTree]
Collude = Callable[[PyTree, jax.Array, jax.Array], PyTree]


def tampering(
    algorithm: Algorithm,
    name: str,
    hostile: np.ndarray,
    forge: Forge | None,
    collude: Collude | None,
    sends_none: Callable[[], None],
) -> Algorithm:
    """`algorithm`, with the `hostile` clients' updates forged before any other stage acts on them.

    If it has no updates to forge, `sends_none` is called. That may show only when its round is traced.
    """
    if algorithm.method is None and algorithm.remake is None:
        sends_none()
        return algorithm
    found: set[Role] = set()

    def updates_in(payload: Payload, data: FederatedData) -> Payload:
        updates = _updates(payload) if data.num_clients == len(hostile) else {}  # Pooled data has no attackers.
        found.update(updates)
        return updates

    def alone(packet: Packet, client: Client) -> Packet:
        def forged(updates: Payload) -> Payload:
            keys = {role: derive(client.key, Purpose.UPLINK, index) for index, role in enumerate(Role)}
            return {role: trees.cast_like(forge(own, keys[role]), own) for role, own in updates.items()}  # type: ignore[misc]

        updates = when(trees.take(hostile, client.id), forged, updates_in(packet.payload, client.data))
        return packet.replace(payload=packet.payload | updates)

    def together(rows: Payload, weights: jax.Array, cohort: Cohort) -> Payload:
        attacking = trees.take(hostile, cohort.clients) & (weights > 0)

        def forged(own: PyTree) -> PyTree:
            theirs = trees.cast_like(collude(trees.widen(own), weights, attacking), own)  # type: ignore[misc]
            return jax.vmap(trees.select)(attacking, theirs, own)

        return rows | {role: forged(own) for role, own in updates_in(rows, cohort.data).items()}

    halves = {"pack": forge and alone, "collude": collude and together}
    # It covers no role, because it changes no reply's size.
    stage = Uplink(name, covers=frozenset(), position=Position.ATTACK, **halves)  # type: ignore[arg-type]

    def with_stage(method: Method) -> Method:
        return method.extend(channel=dataclasses.replace(method.channel, uplink=[*method.channel.uplink, stage]))

    def round(state: State, cohort: Cohort) -> State:
        state = attacked.round(state, cohort)
        if not found:
            sends_none()
        return state

    attacked = algorithm.varied(with_stage)
    return dataclasses.replace(attacked, round=round)


def _updates(payload: Payload) -> Payload:
    shapes = {role: jax.tree.map(jnp.shape, payload[role]) for role in (Role.DELTA, Role.AUXILIARY) if role in payload}
    return {role: payload[role] for role, own in shapes.items() if own == shapes.get(Role.DELTA)}
