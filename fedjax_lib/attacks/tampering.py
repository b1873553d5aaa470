"""The uplink transform by which attackers replace their updates.

An update is a reply's delta, and its auxiliary part where that has the same shapes, as a control variate has. The
rest is sent as it was computed: a negative variance or count of steps would be another attack than the one named.
"""

from collections.abc import Callable
from functools import partial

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
from fedjax_lib.core.exchange.uplink import Position, Uplink, Upload
from fedjax_lib.core.round.algorithm import Algorithm, Method
from fedjax_lib.core.round.context import Round
from fedjax_lib.core.round.engine import Play
from fedjax_lib.core.step.client import Client
from fedjax_lib.errors import UsageError

Forge = Callable[[PyTree, Key], PyTree]
Collude = Callable[[PyTree, jax.Array, jax.Array], PyTree]


def tampering(
    algorithm: Algorithm, name: str, hostile: np.ndarray, forge: Forge | None, collude: Collude | None
) -> Algorithm:
    """`algorithm`, with the `hostile` clients' updates forged before any other transform acts on them.

    Left alone, a method with no updates in any stage would pass for robust. That shows when its last is traced.
    """
    found: set[Role] = set()
    silent_stages: set[Method] = set()

    def updates_in(payload: Payload, data: FederatedData) -> Payload:
        updates = _updates(payload) if data.num_clients == len(hostile) else {}  # Pooled data has no attackers.
        found.update(updates)
        return updates

    def alone(forge: Forge, upload: Upload, client: Client) -> Upload:
        def forged(updates: Payload) -> Payload:
            keys = {role: derive(client.key, Purpose.UPLINK, index) for index, role in enumerate(Role)}
            return {role: trees.cast_like(forge(own, keys[role]), own) for role, own in updates.items()}

        updates = when(trees.take(hostile, client.id), forged, updates_in(upload.payload, client.data))
        return upload.replace(payload=upload.payload | updates)

    def together(collude: Collude, rows: Payload, weights: jax.Array, cohort: Cohort) -> Payload:
        attacking = trees.take(hostile, cohort.clients) & (weights > 0)

        def forged(own: PyTree) -> PyTree:
            theirs = trees.cast_like(collude(trees.widen(own), weights, attacking), own)
            return jax.vmap(trees.select)(attacking, theirs, own)

        return rows | {role: forged(own) for role, own in updates_in(rows, cohort.data).items()}

    def requiring_updates(method: Method, play: Play, round: Round, state: State) -> State:
        after = play(round, state)
        if not found:
            silent_stages.add(method)
        if len(silent_stages) == max(len(algorithm.stages), 1):
            raise UsageError(
                f"{name} forges the model updates that clients send to a server, and {algorithm.name} sends none. "
                "Use an attack on the data alone, such as label_flip."
            )
        return after

    # It covers no role, because it changes no reply's size.
    transform = Uplink(
        name,
        covers=frozenset(),
        position=Position.ATTACK,
        pack=partial(alone, forge) if forge else None,
        collude=partial(together, collude) if collude else None,
    )

    def tampered(method: Method) -> Method:
        channel = method.channel.replace(uplink=[*method.channel.uplink, transform])
        return method.extend(channel=channel, around=(*method.around, partial(requiring_updates, method)))

    return algorithm.varied(tampered)


def _updates(payload: Payload) -> Payload:
    shapes = {role: jax.tree.map(jnp.shape, payload[role]) for role in (Role.DELTA, Role.AUXILIARY) if role in payload}
    return {role: payload[role] for role, own in shapes.items() if own == shapes.get(Role.DELTA)}
