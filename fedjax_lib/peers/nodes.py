"""What a protocol is written with: a node, the messages that it sends, and the mail that it gets."""

import dataclasses
import re
from collections.abc import Callable
from typing import Generic, Self, TypeVar

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import Model
from fedjax_lib.core.base.types import Key, PyTree, Record
from fedjax_lib.core.step.client import Client
from fedjax_lib.errors import UsageError


class Message(Record):
    """Subclass it to declare a type of message. Its annotated fields hold arrays or pytrees, and all of them travel."""


M = TypeVar("M", bound=Message)


class Node(Record):
    """One node, after the round's local training. A step may change its `model` and its `memory`.

    Attributes:
        model: Its model now.
        memory: What else it keeps from step to step and from round to round, by name.
        start: Its model before this round's training.
        initial: The model from which all nodes began.
        client: Its size and its examples, which `send` and `ask` cannot read.
    """

    model: Model
    memory: dict[str, PyTree]
    start: Model
    initial: Model
    client: Client

    @property
    def id(self) -> jax.Array:
        return self.client.id

    @property
    def round(self) -> jax.Array:
        return self.client.round

    @property
    def key(self) -> Key:
        """A key that no other node, round or function of the protocol gets."""
        return self.client.key

    @property
    def params(self) -> PyTree:
        return self.model.params

    @property
    def delta(self) -> PyTree:
        """How far its parameters have moved in this round."""
        return trees.subtract(self.params, self.start.params)

    def with_params(self, params: PyTree) -> Self:
        """A copy with other parameters."""
        return self.replace(model=self.model.replace(params=params))

    def with_memory(self, **entries: PyTree) -> Self:
        """A copy with some entries of `memory` replaced."""
        return self.replace(memory={**self.memory, **entries})


class Mail(Generic[M], Record):
    """What one node gets in an exchange. It has a fixed number of places, of which some may be empty.

    Attributes:
        messages: One message whose arrays have a row for each place. An empty place repeats `own`.
        senders: The id of each place's sender. An empty place has the node's own.
        arrived: Whether each place holds a message.
        weights: The mixing weight of each place; 0 if it is empty.
        own: What the node itself sent.
        own_weight: The mixing weight of that.
    """

    messages: M
    senders: jax.Array
    arrived: jax.Array
    weights: jax.Array
    own: M
    own_weight: jax.Array

    def mixed(self) -> M:
        """The weighted sum of the messages and the node's own, field by field, in floats."""

        def mix(own: jax.Array, rows: jax.Array) -> jax.Array:
            return self.own_weight * own + jnp.tensordot(self.weights, rows, 1, precision="highest")

        return jax.tree.map(mix, self.own, self.messages)

    def only(self, chosen: jax.Array) -> Self:
        """The mail in which only the `chosen` places count as arrived. They and the node's own weigh alike."""
        arrived = self.arrived & chosen
        share = 1 / (1 + arrived.sum())
        return self.replace(arrived=arrived, weights=arrived * share, own_weight=share)


@dataclasses.dataclass(frozen=True, eq=False)
class Exchange(Generic[M]):
    """A step in which all nodes send at once, and then each handles its mail. The functions are written for one node.

    Attributes:
        kind: The type of the messages. Their bytes are the metric `bytes_` and its name, as in `bytes_model`.
        send: `(node) -> message`, for each of its neighbours.
        receive: `(node, mail) -> node`.
        ask: `(node) ->` a fixed number of ids, with -1 in empty places. The node then hears those peers in place of its
            neighbours in the graph, with uniform weights. A node that asks nobody skips the step, at no cost.
        address: `(draft, receiver_id) -> message`, where receivers get different messages. `send` makes the draft.
    """

    kind: type[M]
    send: Callable[[Node], PyTree]
    receive: Callable[[Node, Mail[M]], Node]
    ask: Callable[[Node], jax.Array] | None = None
    address: Callable[[PyTree, jax.Array], M] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.kind, type) and issubclass(self.kind, Message)):
            raise UsageError(f"kind must be a subclass of peers.Message; got {self.kind!r:.60}.")

    @property
    def link(self) -> str:
        """The name under which its bytes are counted."""
        return re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", self.kind.__name__).lower()

    def message(self, draft: PyTree, receiver: jax.Array) -> M:
        """What `receiver` gets of a result of `send`."""
        message = self.address(draft, receiver) if self.address else draft
        if not isinstance(message, self.kind):
            raise UsageError(f"This exchange carries {self.kind.__name__}, and a node sent {type(message).__name__}.")
        return message


Step = Exchange | Callable[[Node], Node]
"""An exchange, or a function by which each node changes itself."""
