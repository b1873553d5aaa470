"""The Gram form: local training without a client's own copy of its dense layers.

After some steps of SGD on inputs `X`, with gradients `D` at the layer's outputs, the weights are `W - lr X.T @ D`,
and they map `x` to `x @ W - lr (x @ X.T) @ D`. A client of few examples need keep only `X` and `D`. The whole cohort
then multiplies by the one `W`, and its summed change is one product.

Nothing here knows of SGD. A matrix in a loop's carry takes this form if the traced step only multiplies by it, and adds
multiples of thin products and of fixed matrices to it. That covers momentum, weight decay, proximal terms and control
variates. Adam or a clipped gradient does more, and the matrix stays as it is.
"""

import operator
from collections.abc import Callable, Hashable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.loops import same_structure, varying
from fedjax_lib.core.base.types import Batch, PyTree
from fedjax_lib.core.kernels.lowrank import UNKNOWN, Formula, Interpreter, Product, Term, Terms, formed, is_zero

_SAVING = 2  # How many times smaller than its matrix the kept factors must be.


class _Carry(NamedTuple):
    """A loop's carry in Gram form.

    Attributes:
        leaves: Those that stay as they are, by their place.
        coefficients: For each of the others, those of its terms' coefficients that change.
        factors: For each product of the step, the factors of all steps.
    """

    leaves: dict[int, Any]
    coefficients: dict[int, dict[str, jax.Array]]
    factors: dict[int, Product]


class GramForm:
    """A loop of at most `steps` of `step(carry, batch)`, with those matrices in Gram form that gain by it."""

    def __init__(self, step: Callable[[Any, Batch], Any], carry: PyTree, batch: Batch, steps: int) -> None:
        self._initial, self._structure = jax.tree.flatten(carry)
        self._steps = steps
        traced = jax.make_jaxpr(lambda *inputs: varying(same_structure(carry, step(*inputs))))(*varying((carry, batch)))
        self._jaxpr = traced.jaxpr
        self._constants = traced.consts
        self._types = [atom.aval for atom in self._jaxpr.invars[: len(self._initial)]]
        inputs = self._jaxpr.invars
        outputs = self._jaxpr.outvars
        self._changing = [place for place, output in enumerate(outputs) if output is not inputs[place]]
        self._products: list[tuple[int, tuple[int, ...], Any]] = []
        self._terms = self._plan({place for place in self._changing if _is_large_matrix(self._types[place])})

    def start(self) -> _Carry:
        def first(place: int, term: Term) -> jax.Array:
            shape = (self._steps,) * _is_past(term)
            own = term == self._own_term(place)
            return jnp.full(shape, own, self._types[place].dtype)

        def blank(rows: int, shape: tuple[int, ...], dtype: Any) -> Product:
            return Product(*(jnp.zeros((self._steps * rows, width), dtype) for width in shape))

        return _Carry(
            {place: self._initial[place] for place in self._changing if place not in self._terms},
            {
                place: {str(term): first(place, term) for term, value in terms.items() if value is UNKNOWN}
                for place, terms in self._terms.items()
            },
            {product: blank(*self._products[product]) for product in _products_in(self._terms.values())},
        )

    def step(self, now: _Carry, index: jax.Array, batch: Batch, real: jax.Array | None) -> _Carry:
        """Take step `index`. It changes nothing if `real` is false."""
        if not self._terms:
            results = jax.core.eval_jaxpr(self._jaxpr, self._constants, *self._leaves(now), *jax.tree.leaves(batch))
        else:
            interpreter, constants, inputs = self._formulas(self._terms, now)
            results = interpreter.run(self._jaxpr, constants, [*inputs, *jax.tree.leaves(batch)])

        def coefficient(place: int, term: Term) -> jax.Array:
            terms = results[place].terms
            dtype = self._types[place].dtype
            if not _is_past(term):
                return jnp.asarray(terms.get(term, 0), dtype)
            # A product's rows share the coefficient of their step.
            rows = self._products[term.part[1]][0]
            latest = terms.get(Term(term.part[1], term.transposed), 0)
            earlier = terms[term][::rows] if term in terms else 0
            return jnp.where(jnp.arange(self._steps) == index, latest, earlier).astype(dtype)

        def keep(factors: jax.Array, latest: jax.Array) -> jax.Array:
            latest = latest if real is None else jnp.where(real, latest, 0)
            return lax.dynamic_update_slice_in_dim(factors, latest, index * len(latest), 0)

        leaves = {place: formed(results[place]) for place in now.leaves}
        coefficients = {
            place: {str(term): coefficient(place, term) for term, value in terms.items() if value is UNKNOWN}
            for place, terms in self._terms.items()
        }
        if real is not None:
            leaves, coefficients = trees.select(real, (leaves, coefficients), (now.leaves, now.coefficients))
        factors = {name: jax.tree.map(keep, kept, interpreter.parts[name]) for name, kept in now.factors.items()}
        return _Carry(leaves, coefficients, factors)

    def finish(self, now: _Carry) -> PyTree:
        """The plain carry. `summed_products` spares forming its matrices where only their sum is read."""
        leaves = self._formulas(self._terms, now)[2] if self._terms else self._leaves(now)
        return jax.tree.unflatten(self._structure, map(formed, leaves))

    def _plan(self, places: set[int]) -> dict[int, Terms]:
        """The terms of each matrix that can stay a formula from step to step. Dry runs add terms until none is new."""
        terms: dict[int, Terms] = {place: {self._own_term(place): 1.0} for place in sorted(places)}
        while terms:
            interpreter, constants, leaves = self._formulas(terms, None)
            batch = [UNKNOWN] * (len(self._jaxpr.invars) - len(leaves))
            results = interpreter.run(self._jaxpr, constants, [*leaves, *batch])
            for place in set(self._changing) - places:
                formed(results[place])
            self._products = interpreter.products
            grown = {place: _merged(terms[place], results[place]) for place in terms if not leaves[place].is_formed}
            fit = {place: each for place, each in grown.items() if each and self._cost(place, each) <= 1}
            if fit == terms:
                fit = {place: each for place, each in fit.items() if self._cost(place, each) > 0}
            if fit.keys() != places:
                return self._plan(set(fit))
            if fit == terms:
                break
            terms = fit
        return terms

    def _cost(self, place: int, terms: Terms) -> float:
        """The size of the factors that a matrix keeps, as a share of what they may have."""
        rows = self._steps * sum(self._products[product][0] for product in _products_in([terms]))
        return _SAVING * rows * sum(self._types[place].shape) / self._types[place].size

    def _formulas(self, terms: dict[int, Terms], now: _Carry | None) -> tuple[Interpreter, list[Any], list[Any]]:
        """An interpreter, and the step's constants and carry for it. Without a carry it is for a dry run."""
        shapes = {self._types[place].shape for place in terms}
        interpreter = Interpreter(shapes, dry=now is None)

        def fixed(value: Any) -> Any:
            known = UNKNOWN if now is None else jnp.asarray(value)
            return interpreter.whole(self._name(value), known) if jnp.shape(value) in shapes else known

        def formula(place: int) -> Formula:
            if now is None:
                return Formula(lambda: UNKNOWN, terms[place])
            own: Terms = {term: now.coefficients[place].get(str(term), value) for term, value in terms[place].items()}
            own |= {term: jnp.repeat(own[term], self._products[term.part[1]][0]) for term in own if _is_past(term)}
            return Formula(lambda: _sum(*interpreter.split(own)).astype(self._types[place].dtype), own)

        constants = list(map(fixed, self._constants))
        leaves = list(map(fixed, self._initial))
        for place in self._changing:
            leaves[place] = formula(place) if place in terms else now.leaves[place] if now else UNKNOWN
        interpreter.parts |= {("past", name): kept for name, kept in (now.factors if now else {}).items()}
        return interpreter, constants, leaves

    def _leaves(self, now: _Carry) -> list[Any]:
        return [now.leaves.get(place, leaf) for place, leaf in enumerate(self._initial)]

    def _own_term(self, place: int) -> Term:
        return Term(self._name(self._initial[place]))

    def _name(self, matrix: Any) -> Hashable:
        """One name for a matrix that the step reads by several ways, as it does the model that it received."""
        return "fixed", next(i for i, each in enumerate([*self._initial, *self._constants]) if each is matrix)


def summed_products(function: Callable[..., tuple[PyTree, PyTree]], *arguments: Any) -> tuple[PyTree, Any, PyTree]:
    """Call `function`, of whose two results the first is only going to be summed over clients.

    Returns that one less its thin products, then a list of those for each of its leaves, and the second result.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    summed, structure = jax.tree.flatten(shapes[0])
    interpreter = Interpreter({leaf.shape for leaf in summed if _is_large_matrix(leaf)}, by_value=True)
    results = interpreter.run(traced.jaxpr, traced.consts, jax.tree.leaves(arguments))
    others = jax.tree.unflatten(jax.tree.structure(shapes[1]), map(formed, results[len(summed) :]))

    def parted(result: Any, leaf: Any) -> tuple[Any, list[Product]]:
        if not isinstance(result, Formula) or result.is_formed or result.rounded:
            return formed(result), []
        matrices, products = interpreter.split(result.terms)
        return sum(matrices, jnp.zeros(() if products else leaf.shape, leaf.dtype)), products

    parts = list(map(parted, results, summed))
    return jax.tree.unflatten(structure, [rest for rest, _ in parts]), [products for _, products in parts], others


def add_products(sums: PyTree, products: list[list[Product]]) -> PyTree:
    """`sums` plus the products that `summed_products` took out. Their leading axes are summed over too."""
    leaves, structure = jax.tree.flatten(sums)
    totals = [_sum([leaf], own).astype(leaf.dtype) for leaf, own in zip(leaves, products, strict=True)]
    return jax.tree.unflatten(structure, totals)


def _sum(matrices: list[jax.Array], products: list[Product]) -> jax.Array:
    def multiply(product: Product) -> jax.Array:
        left, right = (factor.astype(jnp.result_type(*product)).reshape(-1, factor.shape[-1]) for factor in product)
        return lax.dot_general(left, right, (((0,), (0,)), ((), ())))

    return reduce(operator.add, [*matrices, *map(multiply, products)])


def _merged(before: Terms, result: Any) -> Terms | None:
    """Terms that describe a matrix both before and after a step; None if the step's result needs more."""
    if not isinstance(result, Formula) or result.is_formed or result.rounded:
        return None
    after = {}
    for term, value in result.terms.items():
        if isinstance(term.part, int):
            after[Term(("past", term.part), term.transposed)] = UNKNOWN
        elif term.part[0] == "computed":
            return None
        elif not is_zero(value):
            after[term] = value
    return {term: before[term] if before.get(term) == after.get(term) else UNKNOWN for term in before | after}


def _is_past(term: Term) -> bool:
    return isinstance(term.part, tuple) and term.part[0] == "past"


def _products_in(formulas: Iterable[Terms]) -> list[int]:
    return sorted({term.part[1] for terms in formulas for term in terms if _is_past(term)})


def _is_large_matrix(array: Any) -> bool:
    return array.ndim == 2 and array.size >= trees.SMALL_LEAF and array.dtype in (jnp.float32, jnp.float64)
