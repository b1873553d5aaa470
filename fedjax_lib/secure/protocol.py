"""What the protocols have in common: their inputs, their drop-outs, their outcome and their costs."""

import contextlib
import dataclasses
import numbers
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from fedjax_lib.core.base import checks
from fedjax_lib.errors import UsageError, from_extra

CLIENT = "client"
SERVER = "server"
Message = TypeVar("Message", bytes, np.ndarray)

Dropouts = Collection[int] | Mapping[int, str]
"""The clients who never send their input, or for each who drops out, the first step that it misses."""


@dataclasses.dataclass
class Costs:
    """What a run took. Bytes and CPU seconds are by role, summed over the parties who have that role."""

    sent: Counter[str] = dataclasses.field(default_factory=Counter)
    received: Counter[str] = dataclasses.field(default_factory=Counter)
    seconds: dict[str, float] = dataclasses.field(default_factory=lambda: defaultdict(float))
    operations: Counter[str] = dataclasses.field(default_factory=Counter)

    def send(self, sender: str, receiver: str, message: Message, copies: int = 1) -> Message:
        """Count a message, and deliver it."""
        size = copies * (message.nbytes if isinstance(message, np.ndarray) else len(message))
        self.sent[sender] += size
        self.received[receiver] += size
        self.operations["messages"] += copies
        return message

    @contextlib.contextmanager
    def working(self, role: str) -> Iterator[None]:
        start = time.thread_time()
        try:
            yield
        finally:
            self.seconds[role] += time.thread_time() - start


class Outcome(NamedTuple):
    """What the server learns, whose inputs are in it, and what that took."""

    total: np.ndarray
    included: tuple[int, ...]
    costs: Costs


class Aborted(RuntimeError):
    """A protocol stopped without a result. `costs` is what it had taken by then."""

    def __init__(self, reason: str, costs: Costs) -> None:
        super().__init__(reason)
        self.costs = costs


def library(module: str) -> Any:
    return from_extra(module, "crypto")


def as_integers(name: str, values: ArrayLike, *, axes: Collection[int], meaning: str) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "iub" or array.ndim not in axes or not array.size:
        raise UsageError(f"{name} must be whole numbers, {meaning}; got {array.dtype} of shape {array.shape}.")
    if max(-int(array.min()), int(array.max())) >= 2**63:
        raise UsageError(f"{name} must be below 2^63 in magnitude.")
    return array.astype(np.int64)


def as_inputs(inputs: ArrayLike) -> np.ndarray:
    return as_integers("inputs", inputs, axes=[2], meaning="one row a client")


def require_room(inputs: np.ndarray, room: int, coefficients: ArrayLike | None = None) -> None:
    """Refuse inputs whose sum could wrap around."""
    sizes = np.abs(inputs).max(axis=1).astype(object)
    reach = sizes.sum() if coefficients is None else np.abs(coefficients).astype(object) @ sizes
    if reach > room:
        raise UsageError(f"inputs could sum to {reach:,}, and there is room for {room:,}. Give them fewer bits.")


def threshold_of(threshold: int | None, clients: int) -> int:
    """The given threshold, or else more than two thirds of the clients."""
    threshold = 2 * clients // 3 + 1 if threshold is None else threshold
    checks.count("threshold", threshold)
    if threshold > clients:
        raise UsageError(f"threshold must be at most the number of clients, {clients}; got {threshold}.")
    return threshold


def attendance(clients: int, dropouts: Dropouts, steps: Sequence[str] = ("input",)) -> dict[str, list[int]]:
    """The clients who take each step."""
    missed = dropouts if isinstance(dropouts, Mapping) else dict.fromkeys(dropouts, "input")
    for client, step in missed.items():
        if isinstance(client, bool) or not isinstance(client, numbers.Integral) or not 0 <= int(client) < clients:
            raise UsageError(f"dropouts must name clients from 0 to {clients - 1}; got {client!r}.")
        checks.choice("step", step, steps)
    return {
        step: [client for client in range(clients) if missed.get(client) not in steps[: index + 1]]
        for index, step in enumerate(steps)
    }


def require_enough(step: str, left: Collection[int], threshold: int, costs: Costs) -> None:
    if len(left) < threshold:
        raise Aborted(f"Only {len(left)} clients took the step {step!r}, and the threshold is {threshold}.", costs)
