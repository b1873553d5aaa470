"""How a round's clients are chosen."""

import dataclasses
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.randomness import permute
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key, PyTree, Record, static
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.placement.devices import Execution
from fedjax_lib.core.step.client import Client
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError


class Scorable(Protocol):
    """As much of an algorithm as it takes to score its models."""

    @property
    def task(self) -> Task: ...

    @property
    def global_model(self) -> Callable[[State], PyTree]: ...

    @property
    def personal_model(self) -> Callable[[State, Client], PyTree] | None: ...


class Sampling(Record):
    """What a sampler may read.

    Attributes:
        key: This round's key.
        state: The state, and so the round.
        data: The federation. Ids from `data.participants` on are held out, and cannot take part.
        size: The number of places in the cohort.
        algorithm: The method, for a rule that scores clients.
        execution: The devices.
    """

    key: Key
    state: State
    data: FederatedData
    size: int = static()
    algorithm: Scorable | None = static(default=None)
    execution: Execution = static(default=Execution())


class Draw(NamedTuple):
    """Client ids, and which of them are real where a cohort of varying size leaves places empty."""

    clients: jax.Array
    present: jax.Array


class Law(NamedTuple):
    """What is known of how cohorts come about. Differential privacy rests on it.

    Attributes:
        kind: "poisson" if clients join independently, and a random part of an overfull cohort is cut. "uniform" if
            all sets of one size are equally likely. "scored" if clients' data decides. Else it is a "schedule".
        rate: A client's chance under "poisson".
    """

    kind: Literal["schedule", "poisson", "uniform", "scored"] = "schedule"
    rate: float = 0.0


SCHEDULE = Law()


@dataclasses.dataclass(frozen=True)
class Sampler:
    """A rule that chooses each round's clients.

    Attributes:
        name: Recorded in the cohorts that it draws. Two samplers of one name must be the same rule.
        draw: A pure function that returns `sampling.size` client ids, or a `Draw`.
        size: For a rule that decides the cohort's size itself: that size, from the number of clients.
        repeats: Whether a client can be drawn twice in a round.
        reads_state: Whether it reads more of the state than `round`. If not, streamed data can be fetched ahead.
        law: What privacy accounting may assume of it.
    """

    name: str
    draw: Callable[[Sampling], jax.Array | Draw]
    size: Callable[[int], int] | None = None
    repeats: bool = False
    reads_state: bool = True
    law: Law = SCHEDULE

    def cohort_size(self, asked: int | None, num_clients: int) -> int:
        """The number of places in a cohort. Where nothing decides it, everyone takes part."""
        if asked is not None:
            checks.count("cohort_size", asked)
        size = self.size(num_clients) if self.size else asked or num_clients
        if asked not in (None, size):
            raise UsageError(f"The sampler {self.name!r} draws {size} clients, not {asked}. Leave the size out.")
        if size > num_clients and not self.repeats:
            raise UsageError(
                f"A cohort of {size} cannot be drawn from {num_clients} clients. Ask for at most {num_clients}."
            )
        return size


def uniform() -> Sampler:
    """Every set of clients of the cohort's size is equally likely. It costs by the cohort, not the population."""
    return Sampler("uniform", _draw_uniform, reads_state=False, law=Law("uniform"))


def everyone() -> Sampler:
    """All clients, every round."""
    return Sampler("everyone", _draw_everyone, size=int, reads_state=False)


def _draw_uniform(sampling: Sampling) -> jax.Array:
    return permute(sampling.key, jnp.arange(sampling.size), sampling.data.participants)


def _draw_everyone(sampling: Sampling) -> jax.Array:
    return jnp.arange(sampling.size)
