"""What the minimax methods share: the projection of the adversary's weights, and the mean of the iterates."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
import optax

import fedjax_lib as fj
from fedjax_lib import checks, trees

Iterate = Literal["mean", "last"]


def project(point: jax.Array, allowed: jax.Array) -> jax.Array:
    """The nearest point whose entries sum to 1, with none negative, and zeros outside `allowed`."""
    # A common shift changes nothing but the rounding, and an entry more than 1 below the highest ends at 0.
    highest = jnp.max(point, where=allowed, initial=-jnp.inf)
    return optax.projections.projection_simplex(jnp.where(allowed, point - highest, -2))


def with_running_mean(method: fj.Method, publish: Iterate) -> fj.Method:
    """`method`, keeping the mean of its models after each round in `state.server["mean"]`.

    The global model is that "mean", or the "last" model. Clients always train from the last, `state.params`.
    """
    checks.choice("publish", publish, get_args(Iterate))

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        state = method.server_update(state, inbox)
        count = state.server["iterates"] + 1
        mean = state.server["mean"]
        mean = trees.add(mean, trees.subtract(trees.widen(state.model), mean), 1 / count)
        return state.with_server(mean=mean, iterates=count)

    def mean_model(state: fj.State) -> fj.PyTree:
        return method.global_model(state.with_model(trees.cast_like(state.server["mean"], state.model)))

    return method.extend(
        server_state={"mean": lambda setup: trees.widen(setup.model), "iterates": lambda setup: setup.round},
        server_update=server_update,
        global_model=mean_model if publish == "mean" else method.global_model,
    )
