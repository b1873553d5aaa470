"""Work on the first state that compiled code cannot do, such as loading a data set or reading a column's name."""

import dataclasses
from collections.abc import Callable

from fedjax_lib.core.base.randomness import as_key
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key, PyTree
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.round.algorithm import Algorithm


def with_preparation(algorithm: Algorithm, prepare: Callable[[State, FederatedData, Key], State]) -> Algorithm:
    """The same algorithm, with `prepare(state, data, key)` applied to what its `init` returns."""

    def init(key: Key, data: FederatedData, params: PyTree = None) -> State:
        return prepare(algorithm.init(key, data, params), data, as_key(key))

    return dataclasses.replace(
        algorithm, init=init, remake=lambda change: with_preparation(algorithm.varied(change), prepare)
    )
