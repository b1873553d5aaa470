"""A model as a row of layers whose units can be moved, dropped and added.

It is read from the names and shapes of the model's arrays, so it serves linen, nnx and plain functions alike.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.tree_util import KeyEntry
from jax.typing import ArrayLike

import fedjax_lib as fj

_LSTM_GATE = re.compile("[ih][ifgo]")
_VECTOR_ROLES = {"bias": "biases", "scale": "normalisation", "mean": "normalisation", "var": "normalisation"}


class Weights(NamedTuple):
    """A layer's arrays by role. The last axis of each runs over the layer's units.

    Attributes:
        kernels: Their last axis but one runs over the units below, once for each position of a flattened image.
        biases: One number a unit.
        recurrent: From the layer's units to themselves.
        normalisation: One number a unit, in a normalisation layer that follows.
    """

    kernels: tuple[fj.PyTree, ...] = ()
    biases: tuple[fj.PyTree, ...] = ()
    recurrent: tuple[fj.PyTree, ...] = ()
    normalisation: tuple[fj.PyTree, ...] = ()

    def pick_units(self, units: ArrayLike) -> "Weights":
        """The layer of these units, in this order. An index past the end gives a unit of zeros."""
        picked = jax.tree.map(lambda array: _pick(array, units, -1), self)
        return picked._replace(recurrent=tuple(_pick(array, units, -2) for array in picked.recurrent))


@dataclasses.dataclass(frozen=True)
class Layer:
    """A dense, convolutional, embedding or LSTM layer.

    Attributes:
        name: Its path in the model.
        width: Its units, as the task makes it.
        leaves: Where its arrays are among the model's leaves.
        positions: How many times its input holds each unit below.
        fan_in: The weights from one unit below to one of its own. The first layer's whole input counts as one unit.
        normalised_by: The name of the normalisation layer that follows, if any.
    """

    name: str
    width: int
    leaves: Weights
    positions: int
    fan_in: int
    normalised_by: str | None = None

    def pick_inputs(self, weights: Weights, units: ArrayLike) -> Weights:
        """The weights that read these units of the layer below, as `Weights.pick_units` arranges them."""
        return self._by_input(weights, lambda kernel: _pick(kernel, units, -2))

    def mask_inputs(self, weights: Weights, kept: jax.Array) -> Weights:
        """Zero the weights from the units below that are not `kept`."""
        return self._by_input(weights, lambda kernel: jnp.where(kept[:, None], kernel, 0))

    def size(self, units: fj.Scalar, units_below: fj.Scalar) -> fj.Scalar:
        """Its number of parameters at some widths."""
        return units * (self.fan_in * units_below + len(self.leaves.biases) + len(self.leaves.recurrent) * units)

    def _by_input(self, weights: Weights, change: Callable[[jax.Array], jax.Array]) -> Weights:
        def changed(kernel: jax.Array) -> jax.Array:
            *window, _, units = kernel.shape
            return change(kernel.reshape(*window, self.positions, -1, units)).reshape(*window, -1, units)

        return weights._replace(kernels=tuple(map(changed, weights.kernels)))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Chain:
    """A model's layers, from the input to the output."""

    layers: tuple[Layer, ...]

    @property
    def hidden(self) -> tuple[Layer, ...]:
        return self.layers[:-1]

    def split(self, model: fj.PyTree) -> list[Weights]:
        """The weights of each layer."""
        leaves = jax.tree.leaves(model)
        return [jax.tree.map(leaves.__getitem__, layer.leaves) for layer in self.layers]

    def join(self, layers: Sequence[Weights], like: fj.PyTree) -> fj.PyTree:
        """The model of these weights, with the structure of `like`."""
        places = jax.tree.leaves([layer.leaves for layer in self.layers])
        leaves = dict(zip(places, jax.tree.leaves(list(layers)), strict=True))
        return jax.tree.unflatten(jax.tree.structure(like), [leaves[place] for place in range(len(leaves))])

    def pick(self, model: fj.PyTree, units: Sequence[ArrayLike]) -> fj.PyTree:
        """The model that has `units[i]` of each hidden layer `i`, with their weights in and out."""
        layers = self.split(model)
        for index, chosen in enumerate(units):
            layers[index] = layers[index].pick_units(chosen)
            layers[index + 1] = self.layers[index + 1].pick_inputs(layers[index + 1], chosen)
        return self.join(layers, model)

    def size(self, widths: Sequence[fj.Scalar]) -> fj.Scalar:
        """The number of parameters with hidden layers of these widths."""
        pairs = itertools.pairwise((1, *widths, self.layers[-1].width))
        return sum(layer.size(units, below) for layer, (below, units) in zip(self.layers, pairs, strict=True))


def predict(task: fj.Task, model: fj.PyTree, batch: fj.Batch) -> jax.Array:
    """The outputs as the model itself computes them, without the kernels and the narrow types of `task.infer`."""
    task.require("predict")
    assert task.predict is not None
    return task.predict(model, batch)


def read_chain(task: fj.Task, model: fj.PyTree, batch: fj.Batch) -> Chain:
    """The model's layers, in the order in which it predicts with them. Only shapes are read."""
    paths, arrays = zip(*jax.tree.leaves_with_path(model), strict=True)
    in_collections = isinstance(model, Mapping) and "params" in model
    jaxpr = jax.make_jaxpr(partial(predict, task))(model, batch).jaxpr
    used = dict.fromkeys(_reads(jaxpr, dict(zip(jaxpr.invars, range(len(arrays)), strict=False))))

    groups: dict[str, dict[str, list[int]]] = {}
    for leaf in dict.fromkeys([*used, *range(len(arrays))]):
        name, role = _name_and_role(paths[leaf][in_collections:], arrays[leaf].ndim)
        if role is None or leaf not in used:
            raise unsupported(name, "is of another kind" if leaf in used else "takes no part in predicting")
        groups.setdefault(name, {}).setdefault(role, []).append(leaf)

    layers: list[Layer] = []
    for name, roles in groups.items():
        below = layers[-1] if layers else None
        shapes = [arrays[leaf].shape for leaf in roles.get("kernels", ())]
        members = [leaf for leaves in roles.values() for leaf in leaves]
        widths = {arrays[leaf].shape[-1] for leaf in members}
        if below and not shapes and widths == {below.width}:
            leaves = below.leaves._replace(normalisation=(*below.leaves.normalisation, *members))
            layers[-1] = dataclasses.replace(below, leaves=leaves, normalised_by=name)
            continue
        if len(set(shapes)) != 1 or len(widths) != 1 or "normalisation" in roles:
            raise unsupported(name, "is of another kind")
        if below and shapes[0][-2] % below.width:
            raise unsupported(name, f"does not read the {below.width} units of {below.name!r} and nothing else")
        positions = shapes[0][-2] // below.width if below else 1
        fan_in = len(shapes) * math.prod(shapes[0][:-1]) // (below.width if below else 1)
        leaves = Weights(**{role: tuple(leaves) for role, leaves in roles.items()})
        layers.append(Layer(name, widths.pop(), leaves, positions, fan_in))
    return Chain(tuple(layers))


def unsupported(layer: str, reason: str) -> fj.UsageError:
    return fj.UsageError(
        f"The layer {layer!r} {reason}, so units cannot be moved through it. Use a plain row of Flax's dense, "
        "convolutional, embedding and LSTM layers."
    )


def _name_and_role(path: Sequence[KeyEntry], axes: int) -> tuple[str, str | None]:
    """The layer that an array belongs to, and its field in `Weights`."""
    *layer, array = jax.tree_util.keystr(tuple(path), simple=True, separator="/").removesuffix("/value").split("/")
    gate = layer.pop() if layer and _LSTM_GATE.fullmatch(layer[-1]) else ""
    name = "/".join(layer) or "model"
    if array in ("kernel", "embedding") and axes >= 2:
        return name, "recurrent" if gate.startswith("h") else "kernels"
    return name, _VECTOR_ROLES.get(array) if axes == 1 else None


def _reads(jaxpr: core.Jaxpr, leaves: Mapping[core.Var, int]) -> Iterator[int]:
    """The leaves that some variables stand for, in the order in which they are read, also inside calls and scans."""
    for equation in jaxpr.eqns:
        read = {i: leaves[x] for i, x in enumerate(equation.invars) if isinstance(x, core.Var) and x in leaves}
        for inner in core.jaxprs_in_params(equation.params) if read else ():
            if len(inner.invars) == len(equation.invars):
                yield from _reads(inner, {inner.invars[i]: leaf for i, leaf in read.items()})
        yield from read.values()


def _pick(array: jax.Array, indices: ArrayLike, axis: int) -> jax.Array:
    return jnp.take(array, indices, axis, mode="fill", fill_value=0)
