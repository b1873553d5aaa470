"""A federation from arrays that are already divided among clients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Batch
from fedjax_lib.core.data import FederatedData, Split, count_rows, flat_fields, require_in_range
from fedjax_lib.errors import UsageError

Examples = Mapping[str, Any]


def from_clients(
    clients: Sequence[Examples],
    *,
    test: Sequence[Examples] | Examples | None = None,
    validation: Sequence[Examples] | Examples | None = None,
    preprocess: Callable[[Batch], Batch] | None = None,
) -> FederatedData:
    """A federation of one client for each dict of arrays. Clients may have any size, zero too.

    The arrays may be traced, for gradients with respect to the data. A field "example_weight" multiplies
    each example's training loss. Inputs "x" may be a dict of arrays.

    Args:
        clients: Each client's training examples, such as `{"x": x, "y": y}`.
        test: Each client's test examples in the same order, or one dict of examples that no client owns.
        validation: Likewise.
        preprocess: A pure function that is applied to every batch on the device.
    """
    if isinstance(clients, Mapping) or not (clients := list(clients)):
        raise UsageError('clients must be a list with one dict of arrays a client: [{"x": x0, "y": y0}, ...].')
    train = _stack(clients, "clients")
    if train.num_examples == 0:
        raise UsageError("No client has a training example.")
    return FederatedData.of(
        train, _held_out(validation, "validation", train), _held_out(test, "test", train), preprocess
    )


def from_flat(
    examples: Examples,
    sizes: ArrayLike,
    *,
    test: tuple[Examples, ArrayLike] | None = None,
    validation: tuple[Examples, ArrayLike] | None = None,
    preprocess: Callable[[Batch], Batch] | None = None,
) -> FederatedData:
    """A federation from arrays that hold client after client. Nothing is copied, so they may be memory maps.

    Args:
        examples: All training examples, such as `{"x": x, "y": y}`.
        sizes: How many rows belong to each client, in order.
        test: The test examples and their sizes. Rows beyond the sizes' sum belong to no client.
        validation: Likewise.
        preprocess: A pure function that is applied to every batch on the device.
    """
    train = Split.of(examples, np.asarray(sizes))
    if train.offsets[-1] != train.num_examples or train.num_examples == 0:
        raise UsageError(f"sizes must add up to the {train.num_examples} examples, above 0; got {train.offsets[-1]}.")
    validation_split, test_split = (
        None if given is None else Split.of(given[0], np.asarray(given[1])) for given in (validation, test)
    )
    for split in (validation_split, test_split):
        if split is not None and len(split.offsets) != len(train.offsets):
            raise UsageError(f"Every split needs {len(train.sizes)} sizes, one a client; got {len(split.sizes)}.")
    return FederatedData.of(train, validation_split, test_split, preprocess)


def _held_out(given: Sequence[Examples] | Examples | None, name: str, train: Split) -> Split | None:
    if given is None:
        return None
    clients = len(train.sizes)
    if isinstance(given, Mapping):
        split = _stack([given], name).replace(offsets=np.zeros(clients + 1, np.int32), largest=0)
    elif len(given) == clients:
        split = _stack(given, name)
    else:
        raise UsageError(f"{name} lists {len(given)} clients and training {clients}. List the same, in one order.")
    shapes = _row_shapes(split.examples)
    expected = _row_shapes(train.examples)
    if split.num_examples and any(
        shapes.get(field) != expected[field] for field in expected.keys() - {"example_weight"}
    ):
        raise UsageError(f"{name} has examples of {shapes}, where training has {expected}. They must match.")
    return split


def _stack(clients: Sequence[Examples], name: str) -> Split:
    sizes = [count_rows(client, f"{name}[{index}]") for index, client in enumerate(clients)]
    clients = list(map(flat_fields, clients))
    # An empty array's shape and dtype are often accidental, so empty clients have no say in them.
    filled = {index: client for index, client in enumerate(clients) if sizes[index]} or {0: clients[0]}
    expected = _row_shapes(next(iter(filled.values())))
    for index, client in filled.items():
        if _row_shapes(client) != expected:
            raise UsageError(
                f"{name}[{index}] has examples of {_row_shapes(client)}, where others have {expected}. "
                "All need the same fields and shapes."
            )
    parts = filled.values()
    return Split.of({field: _join(field, [part[field] for part in parts]) for field in expected}, sizes)


def _row_shapes(examples: Examples) -> dict[str, tuple[int, ...]]:
    return {field: np.shape(column)[1:] for field, column in examples.items()}


def _join(field: str, columns: list[np.ndarray | jax.Array]) -> np.ndarray | jax.Array:
    if checks.is_traced(columns):
        for column in columns:
            require_in_range(field, column)
        return jnp.concatenate([jnp.asarray(column) for column in columns])
    joined = np.concatenate(columns)
    if joined.dtype.kind not in "biufcV":
        raise UsageError(f"The field {field!r} holds {joined.dtype} values. Encode them as numbers first.")
    return joined
