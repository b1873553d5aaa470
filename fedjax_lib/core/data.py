"""Federated data: every client's examples in flat arrays, with offsets."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core import checks, trees
from fedjax_lib.core.types import Batch, Record, static
from fedjax_lib.errors import UsageError

SplitName = Literal["train", "validation", "test"]
SPLITS: tuple[SplitName, ...] = get_args(SplitName)


class Split(Record):
    """The training, validation or test examples of a federation. `Split.of` builds one.

    Attributes:
        examples: Arrays in their own dtype, one row an example, client after client.
        offsets: Client `k` owns the rows from `offsets[k]` up to `offsets[k + 1]`. Rows after the last
            offset belong to no client, and count only in pooled scores.
        num_examples: The number of rows.
        largest: The size of the largest client.
    """

    examples: Batch
    offsets: Any
    num_examples: int = static()
    largest: int = static()

    @classmethod
    def of(cls, examples: Mapping[str, Any], sizes: Any) -> "Split":
        """Give the first `sizes[0]` rows of `examples` to client 0, the next `sizes[1]` to client 1, ..."""
        rows = count_rows(examples, "The examples")
        sizes = np.asarray(sizes, np.int64)
        if sizes.min() < 0 or sizes.sum() > rows:
            raise UsageError(f"Client sizes must not be negative or add up to more than the {rows} rows.")
        if rows >= 2**31:
            raise UsageError(f"A split holds fewer than 2**31 examples; got {rows}.")
        if rows == 0:  # A gather needs a row to point at, even when it is masked.
            examples = {name: np.zeros((1, *x.shape[1:]), x.dtype) for name, x in examples.items()}
        offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int32)
        return cls(dict(examples), offsets, rows, int(sizes.max()))

    @property
    def sizes(self) -> Any:
        """The number of examples of every client."""
        return self.offsets[1:] - self.offsets[:-1]

    def span(self, clients: Any) -> tuple[jax.Array, jax.Array]:
        """The first row and the size of each of `clients`."""
        start = trees.take(self.offsets, clients)
        return start, trees.take(self.offsets, clients + 1) - start

    def client(self, client: int) -> Batch:
        """One client's examples as stored, for use outside compiled code."""
        start, stop = self.offsets[client], self.offsets[client + 1]
        return {name: column[start:stop] for name, column in self.examples.items()}


class FederatedData(Record):
    """The examples of a population of clients. `fedjax_lib.datasets` builds these.

    Attributes:
        train: What clients train on.
        validation: For choosing settings, if any.
        test: For reporting, if any.
        population: The number of clients that have training examples.
        preprocess: A pure function applied to every batch on the device, so that examples can be stored
            compactly (pixels as bytes).
    """

    train: Split
    validation: Split | None
    test: Split | None
    population: int = static()
    preprocess: Callable[[Batch], Batch] | None = static(default=None)

    @classmethod
    def of(
        cls,
        train: Split,
        validation: Split | None = None,
        test: Split | None = None,
        preprocess: Callable[[Batch], Batch] | None = None,
    ) -> "FederatedData":
        return cls(train, validation, test, int(np.count_nonzero(train.sizes)), preprocess)

    @property
    def num_clients(self) -> int:
        return self.train.offsets.shape[-1] - 1

    def split(self, name: str) -> Split:
        """The split of that name, which must exist."""
        checks.choice("split", name, SPLITS)
        split = getattr(self, name)
        if split is None:
            raise UsageError(f"The data has no {name} split. Pass {name}= when you build it.")
        return split

    def pooled(self) -> "FederatedData":
        """The training examples as one client."""
        offsets = jnp.stack([self.train.offsets[0], self.train.offsets[-1]])
        return FederatedData(
            self.train.replace(offsets=offsets, largest=self.train.num_examples), None, None, 1, self.preprocess
        )

    def batch(self, split: Split, rows: jax.Array, mask: jax.Array) -> Batch:
        """Gather `rows` into a batch as the task sees it."""
        return self._finish(trees.take(split.examples, rows), mask)

    def sample(self) -> Batch:
        """A batch of one example, from which a model learns its shapes."""
        first = {name: jnp.asarray(column[:1]) for name, column in self.train.examples.items()}
        return self._finish(first, jnp.ones(1, bool))

    def _finish(self, examples: Batch, mask: jax.Array) -> Batch:
        return {**(self.preprocess(examples) if self.preprocess else examples), "mask": mask}

    @cached_property
    def placements(self) -> dict[Any, "FederatedData"]:
        """The copies that are already on devices, so that data is moved only once."""
        return {}


def count_rows(examples: Mapping[str, Any], owner: str) -> int:
    """The number of examples in a mapping of arrays, after checking that it is one."""
    if not isinstance(examples, Mapping) or not examples:
        raise UsageError(f'{owner} must be a dict of arrays such as {{"x": x, "y": y}}; got {examples!r:.60}.')
    if "mask" in examples:
        raise UsageError(f'{owner} has a field "mask", a name that is reserved for padding. Rename it.')
    lengths = {name: np.shape(column)[0] if np.ndim(column) else None for name, column in examples.items()}
    rows, *others = set(lengths.values())
    if others or rows is None:
        raise UsageError(f"{owner} must have one row an example in every field; the lengths are {lengths}.")
    return rows
