"""Many small arrays as a few vectors, so that one kernel or one collective serves them all."""

import math

import jax
import jax.numpy as jnp

from fedjax_lib.core.base.types import PyTree, Record, static


class Packed(Record):
    """A tree's leaves, with one vector for all those of each dtype. `Packed.of` builds one."""

    vectors: dict[str, jax.Array]
    structure: jax.tree_util.PyTreeDef = static()
    layout: tuple[tuple[str, tuple[int, ...]], ...] = static()

    @classmethod
    def of(cls, tree: PyTree) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        dtypes = sorted({leaf.dtype.name for leaf in leaves})
        vectors = {each: jnp.concatenate([x.ravel() for x in leaves if x.dtype.name == each]) for each in dtypes}
        return cls(vectors, structure, tuple((leaf.dtype.name, leaf.shape) for leaf in leaves))

    def unpacked(self) -> PyTree:
        """The tree. If the vectors were stacked, so are its leaves."""
        leaves = []
        starts = dict.fromkeys(self.vectors, 0)
        for dtype, shape in self.layout:
            part = self.vectors[dtype][..., starts[dtype] : starts[dtype] + math.prod(shape)]
            leaves.append(part.reshape(part.shape[:-1] + shape))
            starts[dtype] += math.prod(shape)
        return jax.tree.unflatten(self.structure, leaves)
