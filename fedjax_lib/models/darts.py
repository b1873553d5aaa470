"""The search space of Liu, Simonyan and Yang, DARTS: Differentiable Architecture Search, arXiv 1806.09055."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import DTypeLike

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Key
from fedjax_lib.errors import UsageError
from fedjax_lib.models.genotype import INPUTS, LOGITS, NONE, OPERATIONS, POOLS, Edge, Genotype, bundles
from fedjax_lib.models.layers import as_images

SPACES = {"small": OPERATIONS[:5], "full": tuple(name for name in OPERATIONS if name != "conv_3")}
_STEM_WIDTH = 3


def _initial_kernel(key: Key, shape: Sequence[int], dtype: DTypeLike = float) -> jax.Array:
    """PyTorch's initialiser. Drawn flat, each of a supernet's many kernels compiles in half the time."""
    bound = math.prod(shape[:-1]) ** -0.5
    return jax.random.uniform(key, (math.prod(shape),), dtype, -bound, bound).reshape(shape)


_Conv = partial(nn.Conv, use_bias=False, kernel_init=_initial_kernel)


class DARTS(nn.Module):
    """Cells whose edges mix candidate operations: the supernet of `fednas`, or with a `genotype` one architecture.

    The defaults suit a CPU. The paper has channels=16, cells=8, nodes=4, operations="full" and norm="batch".

    Attributes:
        outputs: The number of classes or targets.
        channels: The channels of a node. A reducing cell doubles them, and halves the image.
        cells: The number of cells. Those a third and two thirds of the way are reducing, and so is a lone one.
        nodes: A cell's inner nodes, unless a genotype decides them.
        operations: The candidates. Both spaces have none, skip, and 3x3 average and max pooling. "small" adds a 3x3
            convolution, and "full" separable and dilated ones of 3x3 and 5x5.
        norm: The normalisation after each convolution and pooling.
        stem_stride: The stride of the first convolution. At 2, the cells cost a quarter as much.
        readout: What the head reads: the last cell's "mean" over the image, as in the paper, or all its "pixels",
            which a shallow network needs.
        genotype: An architecture, such as "reducing: conv_3(0)+skip(1) conv_3(2)+max_pool(0)".
    """

    outputs: int
    channels: int = 8
    cells: int = 1
    nodes: int = 2
    operations: Literal["small", "full"] | Sequence[str] = "small"
    norm: Literal["batch", "group"] = "group"
    stem_stride: int = 1
    readout: Literal["mean", "pixels"] = "mean"
    genotype: str | None = None

    def __post_init__(self) -> None:
        for name in ("channels", "cells", "nodes", "stem_stride"):
            checks.count(name, getattr(self, name))
        checks.choice("norm", self.norm, ("batch", "group"))
        checks.choice("readout", self.readout, ("mean", "pixels"))
        if not set(self._candidates()) - {NONE}:
            raise UsageError(f'operations must hold something besides "none"; got {self.operations!r}.')
        if self.genotype is not None:
            for kind in self._kinds():
                Genotype(self.genotype).edges(kind)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        genotype = self.get_variable("derived", "genotype", self.genotype)  # `prune` leaves one in the variables.
        logits = None if genotype else self.param(LOGITS, self._initial_logits)
        x = _Conv(_STEM_WIDTH * self.channels, (3, 3), self.stem_stride, 1, name="stem")(as_images(x, 1))
        normalise = partial(_normalise, self.norm, train)
        x = normalise(x, affine=True)
        earlier = x
        channels = self.channels
        for index, kind in enumerate(self._kinds()):
            stride = 2 if kind == "reducing" else 1
            channels *= stride
            edges = Genotype(genotype).edges(kind) if genotype else self._all_edges()
            cell = Cell(tuple(edges), channels, stride, normalise, name=f"{kind}_{index}")
            latest = x
            x = cell(earlier, latest, logits[kind] if logits else None)
            earlier = latest
        features = x.mean(axis=(1, 2)) if self.readout == "mean" else x.reshape(len(x), -1)
        return nn.Dense(self.outputs, kernel_init=_initial_kernel, name="head")(features)

    @nn.nowrap
    def _candidates(self) -> Sequence[str]:
        if isinstance(self.operations, str):
            checks.choice("operations", self.operations, SPACES)
            return SPACES[self.operations]
        for name in self.operations:
            checks.choice("operations", name, OPERATIONS)
        return [name for name in OPERATIONS if name in self.operations]

    @nn.nowrap
    def _kinds(self) -> list[str]:
        reducing = (self.cells // 3, 2 * self.cells // 3)
        return ["reducing" if index in reducing else "normal" for index in range(self.cells)]

    @nn.nowrap
    def _all_edges(self) -> list[Edge]:
        targets = range(INPUTS, INPUTS + self.nodes)
        names = [name for name in self._candidates() if name != NONE]
        return [Edge(source, target, name) for target in targets for source in range(target) for name in names]

    @nn.nowrap
    def _initial_logits(self, key: Key) -> dict[str, dict[str, jax.Array]]:
        kinds = sorted(set(self._kinds()))
        names = self._candidates()
        tables = 1e-3 * jax.random.normal(key, (len(kinds), len(names), self._all_edges()[-1].row + 1))
        return {kind: dict(zip(names, table, strict=True)) for kind, table in zip(kinds, tables, strict=True)}


class Cell(nn.Module):
    """Each inner node sums its edges, weighted by the softmax of their logits if there are any."""

    edges: tuple[Edge, ...]
    channels: int
    stride: int
    normalise: Callable[..., jax.Array]

    @nn.compact
    def __call__(self, earlier: jax.Array, latest: jax.Array, logits: dict[str, jax.Array] | None) -> jax.Array:
        operation = partial(Operation, channels=self.channels, normalise=self.normalise)
        halves = earlier.shape[1:3] != latest.shape[1:3]
        nodes = {
            0: operation("skip" if halves else "conv_1", stride=2 if halves else 1, name="input_0")(earlier)[0],
            1: operation("conv_1", stride=1, name="input_1")(latest)[0],
        }
        if logits:
            weights = dict(zip(logits, jax.nn.softmax(jnp.stack(list(logits.values())), axis=0), strict=True))
        for name, bundle in bundles(list(self.edges)).items():
            source, _, kind = bundle[0]
            layer = operation(kind, stride=self.stride if source < INPUTS else 1, copies=len(bundle), name=name)
            for edge, output in zip(bundle, layer(nodes[source]), strict=True):
                nodes[edge.target] = nodes.get(edge.target, 0) + (weights[kind][edge.row] if logits else 1) * output
        return jnp.concatenate([nodes[index] for index in range(INPUTS, len(nodes))], axis=-1)


class Operation(nn.Module):
    """Independent copies of an operation on one input, side by side in the channels of a single layer.

    So the program grows with a cell's nodes and not with its edges, and a node is pooled only once.
    """

    kind: str
    channels: int
    stride: int
    normalise: Callable[..., jax.Array]
    copies: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> list[jax.Array]:
        if self.kind == "skip" and self.stride == 1:
            return [x] * self.copies
        if self.kind in POOLS:
            pool = nn.max_pool if self.kind == "max_pool" else partial(nn.avg_pool, count_include_pad=False)
            return [self.normalise(pool(x, (3, 3), (self.stride,) * 2, ((1, 1), (1, 1))))] * self.copies
        family, _, size = self.kind.rpartition("_")
        x = nn.relu(x)
        if self.kind == "skip":
            x = self._halve(x)
        elif family == "conv":
            x = self._convolve(x, int(size), self.stride)
        else:
            x = self._separable(jnp.tile(x, self.copies), int(size), self.stride, 2 if family == "dil_conv" else 1)
        if family == "sep_conv":
            x = self._separable(nn.relu(self.normalise(x, self.copies)), int(size), 1, 1)
        return jnp.split(self.normalise(x, self.copies), self.copies, axis=-1)

    @nn.nowrap
    def _convolve(self, x: jax.Array, size: int, stride: int = 1, dilation: int = 1, groups: int = 1) -> jax.Array:
        layer = partial(_Conv, kernel_dilation=dilation, feature_group_count=groups)
        return layer(self.copies * self.channels, (size, size), stride, dilation * (size // 2))(x)

    @nn.nowrap
    def _separable(self, x: jax.Array, size: int, stride: int, dilation: int) -> jax.Array:
        return self._convolve(self._convolve(x, size, stride, dilation, groups=x.shape[-1]), 1, groups=self.copies)

    @nn.nowrap
    def _halve(self, x: jax.Array) -> jax.Array:
        """Half of the channels come from the even pixels, and half from the odd ones."""
        odd = jnp.pad(x, ((0, 0), (0, 1), (0, 1), (0, 0)))[:, 1:, 1:]
        halves = [_Conv(self.copies * self.channels // 2, (1, 1), 2)(pixels) for pixels in (x, odd)]
        places = halves[0].shape[:-1]
        return jnp.concatenate([half.reshape(*places, self.copies, -1) for half in halves], -1).reshape(*places, -1)


def _normalise(norm: str, train: bool, x: jax.Array, groups: int = 1, affine: bool = False) -> jax.Array:
    """An edge has no scale of its own, which would compete with its logits."""
    if norm == "batch":
        return nn.BatchNorm(not train, momentum=0.9, use_bias=affine, use_scale=affine)(x)
    return nn.GroupNorm(groups, epsilon=1e-5, use_bias=affine, use_scale=affine)(x)
