"""What an agent acts in."""

import dataclasses
from collections.abc import Callable

import jax

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Key, PyTree, Scalar


@dataclasses.dataclass(frozen=True, eq=False)
class Environment:
    """Two pure functions, written for one episode. `parameters` is the array by which agents' environments differ.

    Attributes:
        reset: `(key, parameters) -> (observation, state)`. The observation is an array, and the state any pytree.
        step: `(key, state, action, parameters) -> (observation, state, reward, done)`. Whatever it returns after
            the step that is `done` is ignored.
        actions: How many actions there are. An action is a whole number below this.
        horizon: The most steps in an episode.
        discount: What a reward one step later is worth, in training.
        continuous: Makes an action a vector of `actions` real numbers, without bounds.
    """

    reset: Callable[[Key, jax.Array], tuple[jax.Array, PyTree]]
    step: Callable[[Key, PyTree, jax.Array, jax.Array], tuple[jax.Array, PyTree, Scalar, jax.Array]]
    actions: int
    horizon: int = 200
    discount: Scalar = 0.99
    continuous: bool = False

    def __post_init__(self) -> None:
        checks.count("actions", self.actions)
        checks.count("horizon", self.horizon)
        checks.number("discount", self.discount, at_least=0, at_most=1)
