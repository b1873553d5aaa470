"""Run a traced function without forming its large matrices.

A dense layer's gradient on a small batch is the product of two thin matrices. Sums and multiples of such products
are kept as formulas, which multiply a batch or add up their entries from the factors. Any other use forms the matrix
by the original operations, so whatever the function does, its results change only by rounding.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from fedjax_lib.core.kernels import dense
from fedjax_lib.core.kernels.rewrite import apply, needed


class _Unknown:
    """A value of a dry run, which follows the formulas and computes nothing."""

    def _same(self, *_: Any) -> "_Unknown":
        return self

    __add__ = __radd__ = __mul__ = __rmul__ = __rtruediv__ = __neg__ = _same


UNKNOWN = _Unknown()


class Product(NamedTuple):
    """The matrix `left.T @ right`."""

    left: jax.Array
    right: jax.Array


class Term(NamedTuple):
    """One of an interpreter's `parts`, or its transpose."""

    part: Any
    transposed: bool = False


Terms = dict[Term, Any]
"""A coefficient for each term: a plain number where it is known, an array, or one number a row of a `Product`."""


@dataclasses.dataclass(eq=False)
class Deferred:
    """An array that is made only if something needs it."""

    make: Callable[[], Any]

    @cached_property
    def array(self) -> Any:
        return self.make()


@dataclasses.dataclass(eq=False)
class Uniform(Deferred):
    """An array whose entries are all one `number`."""

    number: Any


@dataclasses.dataclass(eq=False)
class Formula(Deferred):
    """A weighted sum of matrices. A `rounded` one was cast to fewer bits, which only a product may overlook."""

    terms: Terms
    rounded: bool = False

    @property
    def is_formed(self) -> bool:
        return "array" in vars(self)


class Interpreter:
    """Evaluates traced functions, and keeps thin products of the given `shapes` as formulas.

    A `dry` run computes nothing, and takes the same turns as a real one. That does not hold with `by_value`, which also
    follows masks, and cancels a matrix that is added and subtracted.

    Attributes:
        parts: What terms refer to: matrices and products, by name.
        products: The rows and the type of each product that it met. Its place here is its name among the parts.
    """

    def __init__(self, shapes: Collection[tuple[int, ...]], *, dry: bool = False, by_value: bool = False) -> None:
        self.shapes = {*shapes, *(shape[::-1] for shape in shapes)}
        self.dry = dry
        self.by_value = by_value
        self.parts: dict[Hashable, Any] = {}
        self.products: list[tuple[int, tuple[int, ...], Any]] = []

    def run(self, jaxpr: Any, constants: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        """The results of `jaxpr`, some of which may be `Deferred`."""
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in needed(jaxpr.eqns, jaxpr.outvars):
            results = self._results(equation, [_settled(read(atom)) for atom in equation.invars])
            values.update(zip(equation.outvars, results, strict=True))
        return [_settled(read(atom)) for atom in jaxpr.outvars]

    def whole(self, name: Hashable, matrix: Any) -> Formula:
        """A matrix that exists already, as a formula."""
        self.parts[name] = matrix
        return _Whole(lambda: matrix, {Term(name): 1.0})

    def factors(self, term: Term, coefficient: Any) -> Product:
        """A term that is a product, with its coefficient taken into the narrower factor."""
        left, right = self.parts[term.part][:: -1 if term.transposed else 1]
        weights = jnp.reshape(coefficient, (-1, 1))
        return Product(weights * left, right) if left.size < right.size else Product(left, weights * right)

    def split(self, terms: Terms) -> tuple[list[jax.Array], list[Product]]:
        """The terms, weighted: those that are whole matrices, and those that are products."""
        matrices = []
        products = []
        for term, coefficient in terms.items():
            if isinstance(part := self.parts[term.part], Product):
                products.append(self.factors(term, coefficient))
            else:
                matrices.append(_times(coefficient, part.T if term.transposed else part))
        return matrices, products

    def _results(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        def original() -> Sequence[Any]:
            arrays = [formed(operand) for operand in operands]
            return [UNKNOWN] * len(equation.outvars) if self.dry else apply(equation, arrays)

        if not equation.outvars:
            return original()
        name = equation.primitive.name
        result = equation.outvars[0].aval
        formulas = [operand for operand in operands if isinstance(operand, Formula)]
        is_watched = getattr(result, "shape", None) in self.shapes
        if is_watched and not formulas and (terms := self._product(equation, operands)):
            return [Formula(lambda: original()[0], terms)]
        if name == "jit" and (formulas or is_watched):
            return self.run(equation.params["jaxpr"].jaxpr, equation.params["jaxpr"].consts, operands)
        if name == "broadcast_in_dim" and is_watched and not equation.invars[0].aval.ndim:
            return [Uniform(lambda: original()[0], _number(operands[0]))]
        if name == "dot_general" and len(formulas) == 1 and not any(equation.params["dimension_numbers"][1]):
            if (product := self._multiply(equation, operands)) is not None:
                return [product]
        elif name == "convert_element_type" and formulas and jnp.issubdtype(result.dtype, jnp.floating):
            rounded = formulas[0].rounded or result.dtype.itemsize < equation.invars[0].aval.dtype.itemsize
            return [Formula(lambda: original()[0], formulas[0].terms, rounded)]
        elif name == "transpose" and formulas and equation.params["permutation"] == (1, 0):
            terms = {Term(term.part, not term.transposed): each for term, each in formulas[0].terms.items()}
            return [Formula(lambda: original()[0], terms, formulas[0].rounded)]
        elif formulas and not any(formula.rounded for formula in formulas):
            if name == "reduce_sum" and not result.ndim:
                return [self._total(formulas[0].terms, result.dtype)]
            if (terms := self._linear(equation, operands)) is not None:
                return [Formula(lambda: original()[0], terms)]
        return original()

    def _product(self, equation: Any, operands: list[Any]) -> Terms | None:
        """The term of an equation that multiplies two thin matrices."""
        result = equation.outvars[0].aval
        if equation.primitive.name == "dot_general":
            axes, batched = equation.params["dimension_numbers"]
            if any(batched) or any(atom.aval.ndim != len(axes[0]) + 1 for atom in equation.invars):
                return None
        elif dense.is_weight_gradient(equation):
            axes = ((0,), (0,))
        else:
            return None
        rows = equation.invars[0].aval.size // result.shape[0]
        kinds = {atom.aval.dtype for atom in equation.invars}
        if not 0 < rows * sum(result.shape) < result.size or kinds != {result.dtype}:
            return None

        def as_rows(operand: Any, contracted: Sequence[int]) -> Any:
            array = formed(operand)
            return array if self.dry else jnp.moveaxis(array, contracted, range(len(contracted))).reshape(rows, -1)

        self.parts[len(self.products)] = Product(*map(as_rows, operands, axes))
        self.products.append((rows, result.shape, result.dtype))
        return {Term(len(self.products) - 1): 1.0}

    def _linear(self, equation: Any, operands: list[Any]) -> Terms | None:
        """The terms of a sum, of a multiple, or of a choice between a formula and zeros."""
        name = equation.primitive.name
        shapes = [atom.aval.shape for atom in equation.invars]
        numbers = [
            operand.number if isinstance(operand, Uniform) else None if shape else _number(operand)
            for operand, shape in zip(operands, shapes, strict=True)
        ]
        match name, operands, numbers:
            case "neg", [Formula(terms=terms)], _:
                return _scaled(terms, -1.0)
            case ("mul", [Formula(terms=terms), _], [_, factor]) | ("mul", [_, Formula(terms=terms)], [factor, _]):
                return None if factor is None else _scaled(terms, factor)
            case "div", [Formula(terms=terms), _], [_, divisor] if divisor is not None and not is_zero(divisor):
                return _scaled(terms, 1 / divisor)
            case "select_n", [_, _, Formula(terms=terms)], [keep, zero, _] if keep is not None and is_zero(zero):
                return self._masked(terms, keep) if self.by_value else None
            case (("add" | "add_any" | "sub"), _, _) if shapes[0] == shapes[1]:
                first, second = map(self._terms, operands, numbers)
                second = _scaled(second, -1.0) if name == "sub" else second
                sums = first | second | {term: first[term] + second[term] for term in first if term in second}
                return {term: each for term, each in sums.items() if not is_zero(each)}
        return None

    def _terms(self, operand: Any, number: Any) -> Terms:
        if isinstance(operand, Formula):
            return operand.terms
        if is_zero(number):
            return {}
        matrix = formed(operand)
        return self.whole(("computed", id(matrix) if self.by_value else len(self.parts)), matrix).terms

    def _masked(self, terms: Terms, keep: Any) -> Terms:
        """Every factor is masked, because zero times NaN is NaN."""
        masked = {}
        for term, coefficient in terms.items():
            name = ("masked", len(self.parts))
            self.parts[name] = jax.tree.map(lambda factor: jnp.where(keep, factor, 0), self.parts[term.part])
            known = isinstance(coefficient, float)
            masked[Term(name, term.transposed)] = coefficient if known else jnp.where(keep, coefficient, 0)
        return masked

    def _multiply(self, equation: Any, operands: list[Any]) -> Any:
        """The product of a formula and an array, term by term."""
        side = isinstance(operands[1], Formula)
        axes = equation.params["dimension_numbers"][0]
        terms = operands[side].terms
        if len(axes[0]) != 1 or not terms:
            return None
        other = formed(operands[not side])
        if self.dry:
            return UNKNOWN
        dtype = equation.invars[side].aval.dtype
        result = equation.outvars[0].aval
        options = {"precision": equation.params["precision"], "preferred_element_type": result.dtype}

        def times(term: Term, coefficient: Any) -> jax.Array:
            if not isinstance(part := self.parts[term.part], Product):
                matrix = (part.T if term.transposed else part).astype(dtype)
                return _times(coefficient, apply(equation, [other, matrix] if side else [matrix, other])[0])
            near, far = (factor.astype(dtype) for factor in part[:: 1 if axes[side][0] == term.transposed else -1])
            gram = lax.dot_general(other, near, ((axes[not side], (1,)), ((), ())), **options)
            product = jnp.matmul((coefficient * gram).astype(dtype), far, **options)
            return product if side else jnp.moveaxis(product, -1, 0)

        return reduce(operator.add, map(times, terms, terms.values())).astype(result.dtype)

    def _total(self, terms: Terms, dtype: Any) -> Any:
        """The sum of all entries. Where an entry may overflow it is NaN, as a test for finite values expects."""
        if self.dry:
            return UNKNOWN
        matrices, products = self.split(terms)
        total = sum((matrix.sum() for matrix in matrices), jnp.zeros((), dtype))
        for left, right in products:
            largest = jnp.abs(left).sum(axis=1, dtype=dtype) * jnp.abs(right).sum(axis=1, dtype=dtype)
            sums = left.sum(axis=1, dtype=dtype) * right.sum(axis=1, dtype=dtype)
            total += jnp.where(jnp.isfinite(largest), sums, math.nan).sum()
        return total.astype(dtype)


class _Whole(Formula):
    """Using it in full costs nothing, so it stays a formula."""

    is_formed = False


def formed(value: Any) -> Any:
    """The array of a value, which may have been deferred."""
    return value.array if isinstance(value, Deferred) else value


def is_zero(number: Any) -> bool:
    return isinstance(number, float) and number == 0


def _settled(value: Any) -> Any:
    """Once a matrix is formed, it is cheaper than its formula. A norm taken of it then holds for all that follows."""
    return value.array if isinstance(value, Formula) and value.is_formed else value


def _number(scalar: Any) -> Any:
    """A plain float for a constant of the program, so that terms which cancel can be left out."""
    is_constant = not isinstance(scalar, jax.Array | _Unknown) and np.asarray(scalar).dtype != bool
    return float(scalar) if is_constant else scalar


def _scaled(terms: Terms, factor: Any) -> Terms:
    return {term: _times(coefficient, factor) for term, coefficient in terms.items()}


def _times(coefficient: Any, value: Any) -> Any:
    return value if isinstance(coefficient, float) and coefficient == 1 else coefficient * value
