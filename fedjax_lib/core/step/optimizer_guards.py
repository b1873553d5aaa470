"""What a round needs of an optax transformation, and the refusal of one that cannot give it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.kernels.rewrite import Rule, needed, rewrite
from fedjax_lib.errors import UsageError

# Those that grow their step size from nearly 0, or that act only on some steps. Not every optax has them all.
_LONG_MEMORIES = frozenset({
    "COCOBState", "DAdaptAdamWState", "DoGState", "DoWGState", "MechanicState", "ProdigyState",
    "ConditionallyMaskState", "ConditionallyTransformState",
})  # fmt: skip


def guarded(name: str, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """`optimizer`, with the same steps and finite hypergradients. Errors call it `name`."""

    def init(params: PyTree) -> optax.OptState:
        state = optimizer.init(params)
        if any(isinstance(part, optax.LookaheadState) for part in _parts(state)):
            raise UsageError(
                f"{name} is a lookahead, which trains a pair of models. Give its inner optimiser, and a "
                "server_learning_rate below 1 for the slow step."
            )
        return state

    def update(gradient: PyTree, state: optax.OptState, params: PyTree = None) -> tuple[PyTree, optax.OptState]:
        try:
            return rewrite(optimizer.update, _FINITE_SLOPES, _FINITE_SLOPES)(gradient, state, params)
        except TypeError as error:
            if "required keyword-only argument" not in str(error):
                raise
            raise UsageError(
                f"{name} needs more than the gradient and the parameters, as a line search (lbfgs) or polyak_sgd "
                f"needs the loss, and a round gives it only those. Use another optimiser. ({error})"
            ) from None

    return optax.GradientTransformation(init, update)


def require_restartable(optimizer: optax.GradientTransformation, state: optax.OptState, params: PyTree) -> None:
    """Refuse a clients' optimiser that does something else than it says when each round starts it afresh."""
    for part in _parts(state):
        if isinstance(part, optax.MultiStepsState | optax.ApplyEvery):
            raise UsageError(
                "optimizer accumulates gradients over steps, as optax.MultiSteps does, and a client's optimiser "
                "restarts each round, which would drop those not yet applied. Use a larger batch_size instead."
            )
        if isinstance(part, optax.AddNoiseState):
            raise UsageError(
                "optimizer adds noise from a key of its own, and a client's optimiser restarts each round, so every "
                "client and round would get the same noise. Use privacy.local, or a loss term that draws from its key."
            )
        if type(part).__name__ in _LONG_MEMORIES:
            raise UsageError(
                f"optimizer finds its steps over a long run ({type(part).__name__}), and a client's optimiser "
                "restarts each round, so it would hardly move. Use another, or make it the server_optimizer."
            )
    if _follows_a_schedule(optimizer, state, params):
        raise UsageError(
            "optimizer has a schedule inside, and a client's optimiser restarts each round, so the schedule would "
            "too. Give it as a schedule over rounds: learning_rate=schedule, with optimizer=optax.adam or the like."
        )


def _follows_a_schedule(optimizer: optax.GradientTransformation, state: optax.OptState, params: PyTree) -> bool:
    """Optax keeps a schedule's place in a state that holds only a count. A constant schedule never reads it."""
    counts = {id(part.count) for part in _parts(state) if part._fields == ("count",)}
    if not counts:
        return False
    jaxpr = jax.make_jaxpr(lambda state, params: optimizer.update(params, state, params)[0])(state, params).jaxpr
    read = {id(atom) for equation in needed(jaxpr.eqns, jaxpr.outvars) for atom in equation.invars}
    inputs = zip(jax.tree.leaves(state), jaxpr.invars, strict=False)
    return any(id(leaf) in counts and id(variable) in read for leaf, variable in inputs)


def _parts(state: optax.OptState) -> list[Any]:
    """Every named tuple in a state, at any depth."""
    found = []

    def note(node: object) -> bool:
        if isinstance(node, tuple) and hasattr(node, "_fields"):
            found.append(node)
        return False

    jax.tree.leaves(state, is_leaf=note)
    return found


def _with_slope_of(safe: Callable[..., jax.Array], operation: Callable[..., jax.Array]) -> Rule:
    """A rule that changes only the derivative of an operation on floats, so a plain round compiles as without it."""
    marked = jax.custom_jvp(operation)
    marked.defjvp(lambda operands, tangents: (marked(*operands), jax.jvp(safe, operands, tangents)[1]))
    return lambda *operands, **_: marked(*map(jnp.asarray, operands)) if _are_floats(operands) else None


def _are_floats(operands: Sequence[jax.Array]) -> bool:
    return jnp.issubdtype(jnp.result_type(*operands), jnp.floating)


def _safe_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """A base of nearly 0 has no slope, as that of a negative power would overflow."""
    is_clear = jnp.abs(base) > 1e-20
    return jnp.where(is_clear, jnp.where(is_clear, base, 1) ** exponent, 0)


# Adam's second moment is 0 for a weight that has had no gradient, and so is the norm by which a clip divides in a
# step of padding. The slopes there are infinite, and would make the whole hypergradient NaN.
_FINITE_SLOPES = {
    "sqrt": _with_slope_of(trees.safe_sqrt, jnp.sqrt),
    "pow": _with_slope_of(_safe_power, jnp.power),
    "div": _with_slope_of(trees.safe_divide, lambda above, below: above / below),
}
