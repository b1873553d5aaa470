"""Files of weights, and fitting their arrays to a model. Nothing is unpickled."""

import io
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from flax import serialization

from fedjax_lib.core.base.types import PyTree
from fedjax_lib.errors import UsageError

Weights = dict[str, np.ndarray]
"""Arrays by their paths, such as "params/head/bias"."""

_READERS: dict[str, Callable[[Path], PyTree]] = {
    ".msgpack": lambda path: serialization.msgpack_restore(path.read_bytes()),
    ".npz": lambda path: dict(np.lib.npyio.NpzFile(io.BytesIO(path.read_bytes()), allow_pickle=False)),
    ".safetensors": safetensors.numpy.load_file,
}
_DAMAGE = (ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)
_MOST_NAMED = 5


def read_weights(path: Path) -> Weights:
    if (read := _READERS.get(path.suffix.lower())) is None:
        raise UsageError(f"{path} must be a run folder, or end in {' or '.join(_READERS)}. Pickles are never read.")
    try:
        return by_path(read(path))
    except _DAMAGE as error:
        raise UsageError(f"{path} is damaged, or is no {path.suffix} file of arrays ({error!s:.200}).") from None


def by_path(model: PyTree) -> Weights:
    leaves = jax.tree.leaves_with_path(model)
    weights = {_name(path): np.asarray(leaf) for path, leaf in leaves}
    if len(weights) < len(leaves):
        raise UsageError('two arrays have one path, as "." and "/" both part its names')
    return weights


def closest(weights: Weights, templates: Sequence[PyTree]) -> int:
    """Which template shares the most paths with `weights`."""
    return int(np.argmax([len(paths_of(each).keys() & weights.keys()) for each in templates]))


def fitted(weights: Weights, template: PyTree, origin: Path) -> PyTree:
    """`weights` in the structure and types of `template`."""
    wanted = paths_of(template)
    shared = [name for name in wanted if name in weights]
    faults = {
        "It lacks": [name for name in wanted if name not in weights],
        "The model has no": [name for name in weights if name not in wanted],
        "It has other shapes for": [
            f"{name} ({weights[name].shape}, and the model {wanted[name].shape})"
            for name in shared
            if weights[name].shape != wanted[name].shape
        ],
        "It has other kinds of value for": [
            f"{name} ({weights[name].dtype}, and the model {wanted[name].dtype})"
            for name in shared
            if _kind(weights[name].dtype) != _kind(wanted[name].dtype)
        ],
    }
    if lines := [f"{fault} {_some(names)}." for fault, names in faults.items() if names]:
        raise UsageError("\n".join([f"model.start_from={origin} does not fit the model.", *lines]))
    with np.errstate(over="ignore"):
        cast = {name: weights[name].astype(wanted[name].dtype) for name in wanted}
    if wild := [name for name, array in cast.items() if not np.isfinite(array).all()]:
        raise UsageError(f"model.start_from={origin} has values that are not finite, in {_some(wild)}.")
    return jax.tree.map_with_path(lambda path, _: cast[_name(path)], template)


def paths_of(template: PyTree) -> dict[str, jax.ShapeDtypeStruct]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(template)}


def _name(path: jax.tree_util.KeyPath) -> str:
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):  # The array within an nnx variable.
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/").replace(".", "/")


def _kind(dtype: np.dtype) -> str:
    return "f" if jnp.issubdtype(dtype, jnp.floating) else dtype.kind.replace("u", "i")


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
