"""A data set before it is divided among clients."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fedjax_lib.core.data import count_rows
from fedjax_lib.core.types import Batch


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Pooled examples, which `federate` divides.

    Attributes:
        train: Arrays with one row an example: the inputs "x", the targets "y", and any others.
        test: Likewise, if there is a test set.
        classes: The number of classes, or None if the targets are not labels.
        train_clients: For data that comes from real clients, the index of each training example's client.
        test_clients: Likewise for the test examples.
        preprocess: A pure function that is applied to every batch on the device.
    """

    train: dict[str, np.ndarray] = dataclasses.field(repr=False)
    test: dict[str, np.ndarray] | None = dataclasses.field(default=None, repr=False)
    classes: int | None = None
    train_clients: np.ndarray | None = dataclasses.field(default=None, repr=False)
    test_clients: np.ndarray | None = dataclasses.field(default=None, repr=False)
    preprocess: Callable[[Batch], Batch] | None = None

    @property
    def size(self) -> int:
        """The number of training examples."""
        return count_rows(self.train, "The training set")


def scale_pixels(batch: Batch) -> Batch:
    """From bytes to [0, 1]. Done on the device, it lets images be stored in a quarter of the memory."""
    return {**batch, "x": batch["x"].astype(float) / 255}
