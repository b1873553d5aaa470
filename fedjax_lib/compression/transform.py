"""What compressors share: which uploads they act on, error feedback, and the byte counts."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.types import Key, PyTree
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.compatibility import Trait
from fedjax_lib.core.exchange.roles import Payload, Role
from fedjax_lib.core.exchange.uplink import Position, Uplink, Upload
from fedjax_lib.core.step.client import Client
from fedjax_lib.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Codec:
    """A lossy code for one flat vector. Arrays stay dense, so its size is computed and not measured.

    Attributes:
        name: For messages.
        round_trip: `(vector, key) ->` the vector as the server decodes it.
        bits: From a vector's length to the size of its code.
    """

    name: str
    round_trip: Callable[[jax.Array, Key], jax.Array]
    bits: Callable[[int], int]


def compressing(codec: Codec, error_feedback: bool) -> Uplink:
    """The transform that encodes the delta, and an auxiliary vector of the same shapes, each as one flat vector."""

    def no_residuals(payload: Payload, data: FederatedData) -> dict[str, jax.Array]:
        return {role.value: ravel_pytree(trees.widen(payload[role]))[0] for role in _compressible(payload)}

    def pack(upload: Upload, client: Client) -> Upload:
        payload = dict(upload.payload)
        sizes = dict(upload.sizes)
        residuals = dict(upload.memory or {})
        for index, role in enumerate(_compressible(payload)):
            vector, unflatten = ravel_pytree(trees.widen(payload[role]))
            if error_feedback:
                if role not in residuals or residuals[role].shape != vector.shape:
                    raise UsageError(f"error_feedback must be off: this method's {role} differs between its exchanges.")
                vector += residuals[role]
            decoded = codec.round_trip(vector, derive(client.key, Purpose.UPLINK, index))
            decoded = jnp.where(trees.all_finite(vector), decoded, jnp.nan)  # A code must not hide divergence.
            payload[role] = trees.cast_like(unflatten(decoded), payload[role])
            sizes[role] = -(-codec.bits(vector.size) // 8)
            if error_feedback:
                residuals[role.value] = vector - ravel_pytree(trees.widen(payload[role]))[0]
        return upload.replace(payload=payload, sizes=sizes, memory=residuals)

    return Uplink(
        codec.name,
        covers=frozenset({Role.DELTA, Role.AUXILIARY}),
        position=Position.COMPRESS,
        pack=pack,
        client_state=no_residuals if error_feedback else None,
        traits=frozenset({Trait.NEEDS_A_DELTA}),
    )


def _compressible(payload: Payload) -> list[Role]:
    """Counts, step lengths and BatchNorm's variances are small, and lose their meaning when entries are dropped."""
    if Role.DELTA not in payload:
        return []
    delta = _layout(payload[Role.DELTA])
    return [role for role in (Role.DELTA, Role.AUXILIARY) if role in payload and _layout(payload[role]) == delta]


def _layout(tree: PyTree) -> list[tuple[tuple[int, ...], bool]]:
    return [(leaf.shape, trees.is_float(leaf)) for leaf in jax.tree.leaves(tree)]
