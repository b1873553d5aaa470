"""What clients upload, and the parts that act on it on its way to the server."""

import dataclasses
import enum
from collections.abc import Callable, Collection
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core import checks, trees
from fedjax_lib.core.client import Client
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.types import PyTree, Record
from fedjax_lib.errors import UsageError


class Role(enum.StrEnum):
    """The kinds of thing in a reply. Statistics are summed, and the others go through the aggregator."""

    DELTA = "delta"
    MODEL_STATE = "model_state"
    AUXILIARY = "auxiliary"
    STATISTICS = "statistics"


AVERAGED = frozenset(Role) - {Role.STATISTICS}


class Reply(Record):
    """What a client uploads, by role.

    Attributes:
        delta: The change that it proposes to the trained parameters.
        model_state: Its untrained model state, such as BatchNorm statistics.
        auxiliary: Further vectors to average, such as a control variate.
        statistics: Things to sum, such as counts.
        metrics: Numbers for the simulator's records, averaged over examples. They do not travel.
        wire_bytes: Its size, where the arrays overstate that, as they do with rows that are left out or with
            codes of a few bits. Once an uplink stage has acted on the reply, the arrays count again.
    """

    delta: PyTree = None
    model_state: PyTree = None
    auxiliary: PyTree = None
    statistics: PyTree = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    wire_bytes: Any = None

    def payload(self) -> dict[Role, PyTree]:
        """The roles that hold something."""
        return {role: getattr(self, role) for role in Role if jax.tree.leaves(getattr(self, role))}


@dataclasses.dataclass(frozen=True)
class Aggregator:
    """A rule that takes the place of the weighted mean. It sees all replies at once.

    Attributes:
        name: For messages.
        combine: `(stacked, weights) -> combined`, called for each averaged role. `stacked` has one row a
            member of the cohort. A member without a usable reply has weight 0 and a row of zeros.
        min_replies: With fewer usable replies the round changes nothing.
        covers: The roles that it protects. A method that uploads anything else is refused.
    """

    name: str
    combine: Callable[[PyTree, jax.Array], PyTree]
    min_replies: int = 1
    covers: frozenset[Role] = AVERAGED


@dataclasses.dataclass(frozen=True)
class Uplink:
    """Something that happens to a reply as it leaves its client: an attack, clipping, noise, compression.

    Attributes:
        name: For messages.
        apply: `(tree, client) -> tree`, called for each role that it covers, with a `client.key` of its own.
            Bytes are counted from what the last stage returns.
        covers: The roles that it acts on.
        protects: Whether it makes a guarantee, which a role that it does not cover would void. A method
            that uploads such a role is then refused.
    """

    name: str
    apply: Callable[[PyTree, Client], PyTree]
    covers: frozenset[Role] = frozenset({Role.DELTA})
    protects: bool = False


Weighting = Literal["examples", "uniform"] | jax.Array | np.ndarray
"""A reply counts by its client's examples, or equally, or by an array of one weight a client."""


@dataclasses.dataclass(frozen=True, eq=False)
class Channel:
    """How replies reach the server.

    Attributes:
        weighting: How much each reply counts.
        aggregator: The rule that combines them. None is the weighted mean, summed chunk by chunk.
        uplink: The stages that each reply passes, in order.
        keep_replies: Whether the server also gets the replies one by one, at a cohort's worth of memory.
            A function `(reply, client) -> reply` keeps only the part that it returns.
    """

    weighting: Weighting = "examples"
    aggregator: Aggregator | None = None
    uplink: tuple[Uplink, ...] = ()
    keep_replies: bool | Callable[[Reply, Client], Reply] = False

    def __post_init__(self) -> None:
        if isinstance(self.weighting, str):
            checks.choice("weighting", self.weighting, ("examples", "uniform"))
        elif not checks.is_traced(self.weighting):
            weights = np.asarray(self.weighting)
            if weights.ndim != 1 or not np.all(np.isfinite(weights) & (weights >= 0)):
                raise UsageError(f"weighting must hold one weight a client, none negative; got {weights}.")
        if not isinstance(self.aggregator, Aggregator | None):
            raise UsageError(f"aggregator must be one such as aggregators.median(); got {self.aggregator!r}.")

    def keeping(self, part: bool | Callable[[Reply, Client], Reply] = True) -> "Channel":
        """The channel of a server that learns from each reply as well as from their mean."""
        if self.aggregator is not None:
            raise UsageError(
                f"aggregator must be left out: this method's server learns from each reply by itself, which would "
                f"go around {self.aggregator.name}."
            )
        return dataclasses.replace(self, keep_replies=part)

    def check_covers(self, roles: Collection[Role]) -> None:
        """Refuse uploads that would go around a protection."""
        for part in (self.aggregator, *(stage for stage in self.uplink if stage.protects)):
            if part is not None and (exposed := sorted(set(roles) - part.covers)):
                raise UsageError(
                    f"{part.name} does not cover the {' and '.join(exposed)} that this method uploads, which "
                    f"would go around it. Use a method that uploads only: {', '.join(sorted(part.covers))}."
                )

    def weight(self, client: Client) -> jax.Array:
        if isinstance(self.weighting, str):
            return jnp.asarray(client.size if self.weighting == "examples" else 1, float)
        return trees.take(jnp.asarray(self.weighting, float), client.id)

    def total_weight(self, data: FederatedData) -> Any:
        """The weight of the whole population. Empty and held-out clients have none."""
        if isinstance(self.weighting, str):
            return data.train.offsets[data.participants] if self.weighting == "examples" else data.population
        if len(self.weighting) != data.num_clients:
            raise UsageError(f"weighting has {len(self.weighting)} weights for {data.num_clients} clients.")
        weights, sizes = (each[: data.participants] for each in (jnp.asarray(self.weighting, float), data.train.sizes))
        return jnp.sum(weights, where=sizes > 0)
