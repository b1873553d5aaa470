"""Data and client state on the host, brought to the devices a window of clients at a time."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.data import NOBODY, FederatedData, Split
from fedjax_lib.core.placement.devices import Execution, place_data, replicate
from fedjax_lib.core.placement.storage import HostTable

_WINDOW_BYTES = 32 * 2**20
_GROUPS_A_WINDOW = 64


class Window(NamedTuple):
    """The clients of some consecutive groups, such as rounds' cohorts, with their examples and their memory."""

    groups: int
    clients: np.ndarray
    data: FederatedData
    memory: PyTree


class Windows:
    """Cuts host data into windows of one shape, so that one compiled program serves them all.

    A window has room for any `group_size` clients, and for more while that is cheap.
    """

    def __init__(
        self, data: FederatedData, splits: Iterable[str], state: State, group_size: int, execution: Execution
    ) -> None:
        self._data = data
        self._execution = execution
        self._table = state.clients if isinstance(state.clients, HostTable) else None
        self._no_memory = state.clients
        self._sizes = {name: split.sizes for name, split in data.splits().items() if name in splits}
        most = min(data.num_clients, _GROUPS_A_WINDOW * group_size)
        memory_bytes = 1 if self._table is None else max(1, trees.size_in_bytes(self._table.initial))
        self._slots = min(most, max(group_size, _WINDOW_BYTES // memory_bytes))
        example_bytes = max(1, trees.size_in_bytes(data.example))
        self._rows = {}
        for name, sizes in self._sizes.items():
            cheap = min(_WINDOW_BYTES // example_bytes, self._slots * data.split(name).largest, int(sizes.sum()))
            self._rows[name] = max(1, cheap, int(np.sort(sizes)[-group_size:].sum()))

    def of(self, groups: Iterable[np.ndarray]) -> Iterator[Window]:
        """The windows of `groups`. Each is read while the caller works on the one before.

        The caller writes a window's changed memory to the table before it asks for the next window.
        """
        with ThreadPoolExecutor(1) as reader:
            loading = (reader.submit(self._load, *packed) for packed in self._pack(groups))
            stale = np.zeros(0, np.int32)
            for current, _ in itertools.pairwise(itertools.chain(loading, [Future()])):
                window = current.result()
                self._read_again(window, stale)
                stale = window.clients
                yield window

    def _read_again(self, window: Window, changed: np.ndarray) -> None:
        """The window was read while the one before was training, which may have changed clients that they share."""
        if self._table is not None:
            shared, slots, _ = np.intersect1d(window.clients, changed, assume_unique=True, return_indices=True)
            for column, rows in zip(*map(jax.tree.leaves, (window.memory, self._table.read(shared))), strict=True):
                column[slots] = rows

    def _pack(self, groups: Iterable[np.ndarray]) -> Iterator[tuple[int, np.ndarray]]:
        """How many groups fit in each window, and their clients."""
        count = 0
        clients = np.zeros(0, np.int32)
        for group in groups:
            both = np.union1d(clients, group)
            if len(both) > self._slots or any(self._sizes[name][both].sum() > n for name, n in self._rows.items()):
                yield count, clients
                count = 0
                both = np.unique(group)
            count = count + 1
            clients = both
        yield count, clients

    def _load(self, groups: int, clients: np.ndarray) -> Window:
        resident = np.pad(clients.astype(np.int32), (0, self._slots - len(clients)), constant_values=NOBODY)
        rows = {name: self._gather(self._data.split(name), name, clients) for name in self._sizes}
        resident, rows = replicate(jax.device_put((resident, rows)), self._execution)
        outline = place_data(self._data, self._execution)
        splits = {name: outline.split(name).replace(**fields) for name, fields in rows.items()}
        memory = self._no_memory if self._table is None else self._table.read(clients, self._slots)
        return Window(groups, clients, outline.replace(storage="replicated", resident=resident, **splits), memory)

    def _gather(self, split: Split, name: str, clients: np.ndarray) -> dict[str, PyTree]:
        sizes = self._sizes[name][clients]
        starts = np.cumsum(sizes) - sizes
        rows = np.repeat(split.offsets[clients] - starts, sizes) + np.arange(int(sizes.sum()))

        def fill(column: np.ndarray) -> np.ndarray:
            buffer = np.zeros((self._rows[name], *column.shape[1:]), column.dtype)
            np.take(column, rows, axis=0, out=buffer[: len(rows)], mode="clip")
            return buffer

        starts = np.pad(starts.astype(np.int32), (0, self._slots - len(clients)))
        return {"examples": jax.tree.map(fill, split.examples), "starts": starts}
