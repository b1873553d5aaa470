"""Uplink transforms that lose uploads.

The server acknowledges what arrives. A client that hears nothing goes back to the state that it had before the round,
so that what it keeps, such as a control variate, stays in step with the server.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Count, Scalar
from fedjax_lib.core.exchange.compatibility import Trait
from fedjax_lib.core.exchange.roles import Payload, Role
from fedjax_lib.core.exchange.uplink import Arrivals, Position, Uplink, Upload
from fedjax_lib.core.step.client import Client
from fedjax_lib.errors import UsageError

Aggregation = Literal["received_mean", "inverse_probability"]
LEAST_CHANCE = 0.05
"""Inverse probabilities above the inverse of this would let one upload throw the model far off."""


class Passage(NamedTuple):
    """One upload's fate, the chance that it had, and the bytes that were sent if they are not just its own."""

    arrives: jax.Array
    chance: Scalar
    size: Count | None = None


def erasures(loss_rate: Scalar | Sequence[float] = 0.1, aggregation: Aggregation = "received_mean") -> Uplink:
    """Each upload arrives whole or not at all, at a given rate.

    Args:
        loss_rate: The chance that an upload is lost, or a list of one chance a client.
        aggregation: The "received_mean" leans to the clients with good links. "inverse_probability" divides each
            change by its chance of arriving, which must be at least 0.05, and is unbiased.
    """
    each_its_own = isinstance(loss_rate, list | tuple) or np.ndim(loss_rate) == 1
    if not checks.is_traced(loss_rate):
        rates: Any = np.asarray(loss_rate).tolist() if each_its_own else [loss_rate]
        for rate in set(rates) if np.ndim(rates) == 1 else rates:
            checks.number("loss_rate", rate, at_least=0, at_most=1)
        require_chance("loss_rate", 1 - max(rates, default=0), aggregation)

    def send(upload: Upload, client: Client) -> Passage:
        rates = jnp.asarray(loss_rate, float)
        if each_its_own and len(rates) != client.data.num_clients:
            raise UsageError(f"loss_rate has {len(rates)} chances for {client.data.num_clients} clients.")
        chance = 1 - (trees.take(rates, client.id) if each_its_own else rates)
        return Passage(jax.random.uniform(client.key) < chance, chance)

    return losing("erasures", send, aggregation)


def packets(
    loss_rate: Scalar = 0.1, aggregation: Aggregation = "received_mean", *, tries: int = 3, packet_bytes: int = 1500
) -> Uplink:
    """An upload is cut into packets, which are lost and sent again one by one. It arrives if all of them do.

    For `M` packets that chance is `(1 - loss_rate^tries)^M`, so compression also makes an upload likelier to arrive.
    Every try counts in `bytes_up`.

    Args:
        loss_rate: The chance that one try of one packet fails.
        aggregation: The "received_mean", or "inverse_probability", which divides each change by its chance of
            arriving. That must be at least 0.05.
        tries: How often a packet is sent at most.
        packet_bytes: The most that a packet holds.
    """
    checks.number("loss_rate", loss_rate, at_least=0, below=1)
    checks.count("tries", tries)
    checks.count("packet_bytes", packet_bytes)

    def send(upload: Upload, client: Client) -> Passage:
        size = upload.wire_bytes
        count = -(-size // packet_bytes)
        with jax.ensure_compile_time_eval():
            chance = jnp.exp(count * jnp.log1p(-(jnp.asarray(loss_rate, float) ** tries)))
        require_chance("loss_rate", chance, aggregation)

        def try_once(pending: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            return jax.random.binomial(key, pending, jax.lax.stop_gradient(loss_rate)), pending

        missing, sent = jax.lax.scan(try_once, jnp.zeros((), float) + count, jax.random.split(client.key, tries))
        again = sent[1:].sum() * trees.safe_divide(size, count)
        return Passage(missing == 0, chance, jnp.uint32(size) + jnp.round(again).astype(jnp.uint32))

    return losing("packets", send, aggregation)


def losing(name: str, send: Callable[[Upload, Client], Passage], aggregation: Aggregation) -> Uplink:
    """The transform in which `send` decides each upload's fate. The metric "lost" counts those that do not arrive."""
    checks.choice("aggregation", aggregation, get_args(Aggregation))
    unbiased = aggregation == "inverse_probability"

    def pack(upload: Upload, client: Client) -> Upload:
        arrives, chance, size = send(upload, client)
        upload = upload.replace(lost=~arrives, size=upload.wire_bytes if size is None else size)
        return upload.replace(payload=_scaled(upload.payload, 1 / jnp.maximum(chance, LEAST_CHANCE) if unbiased else 1))

    def over_all_who_sent(arrivals: Arrivals) -> Arrivals:
        arrived = trees.safe_divide(arrivals.weight, arrivals.weight + arrivals.lost.sum())
        return arrivals.replace(sums=_scaled(arrivals.sums, arrived))

    # It covers no role, because it changes no array's size.
    return Uplink(
        name,
        covers=frozenset(),
        position=Position.LINK,
        pack=pack,
        unpack=over_all_who_sent if unbiased else None,
        metrics=("lost",),
        traits=frozenset({Trait.RESCALES} if unbiased else ()),
    )


def require_chance(blamed: str, chance: Scalar, aggregation: Aggregation) -> None:
    """Refuse to divide by a chance that is known to be too small. One that is traced is raised to the least."""
    if aggregation == "inverse_probability" and not checks.is_traced(chance) and float(chance) < LEAST_CHANCE:
        raise UsageError(
            f"{blamed} leaves an upload a chance of {float(chance):.2g}, and 'inverse_probability' needs at least "
            f"{LEAST_CHANCE}. Improve the link, or use 'received_mean'."
        )


def _scaled(payload: Payload, factor: Scalar) -> Payload:
    """Only the change is scaled: a variance or a count of steps means nothing once it is."""
    return {role: trees.scale(tree, factor) if role is Role.DELTA else tree for role, tree in payload.items()}
