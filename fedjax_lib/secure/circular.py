"""Turbo-Aggregate (arXiv 2002.04156), in our reading: a masked sum passes from group to group in a coded form.

A group of g holds a polynomial of degree below g, whose mean over the points 1 to g is the sum so far. Member j has
its values at j and at g + j, so any half of the group can hand the sum on.
"""

import functools
import math
import secrets
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike

from fedjax_lib.core.base import checks
from fedjax_lib.secure.protocol import CLIENT, SERVER, Aborted, Costs, Outcome, as_inputs, attendance, require_room
from fedjax_lib.secure.shamir import interpolation

_PRIME = 2**31 - 1
ROOM = _PRIME // 2


def circular_sum(
    inputs: ArrayLike, *, dropouts: Collection[int] = (), group_size: int | None = None, seed: int | None = None
) -> Outcome:
    """The sum of the survivors' inputs, in a number of messages that grows as clients times `group_size`.

    It raises `Aborted` if any group loses more than half of its members.

    Args:
        inputs: Whole numbers, one row a client.
        dropouts: The clients who send nothing.
        group_size: By default the even number nearest to log2 of the number of clients, and at least 4.
        seed: Decides the groups, which are public. Masks come from the operating system whatever it is.
    """
    inputs = as_inputs(inputs)
    costs = Costs()
    rng = np.random.default_rng(seed)
    require_room(inputs, ROOM)
    clients, length = inputs.shape
    survivors = attendance(len(inputs), dropouts)["input"]
    size = default_group_size(clients) if group_size is None else group_size
    checks.count("group_size", size, at_least=2)
    order = rng.permutation(clients).tolist()
    alive = set(survivors)

    with costs.working(SERVER):
        masks = [costs.send(SERVER, CLIENT, _random(length).astype(np.uint32)) for _ in range(clients)]
    if not survivors:
        raise Aborted("No client is left.", costs)

    # Survivors stand in, with no input, for the last group's empty places and for all those of a final group.
    groups = [order[at : at + size] for at in range(0, clients, size)]
    staffed = [[at for at in range(size) if at >= len(group) or group[at] in alive] for group in [*groups, order[:0]]]
    held: dict[int, np.ndarray] = {}
    for number, group in enumerate(groups):
        if 2 * len(staffed[number]) < size:
            raise Aborted(f"Group {number} has {len(staffed[number])} of its {size} members, and needs half.", costs)
        with costs.working(CLIENT):
            sent = [_deal(inputs[client] + masks[client], size, costs) for client in group if client in alive]
            for pair in [*(pair for pairs in sent for pair in pairs), *list(held.values()) * size]:
                costs.send(CLIENT, CLIENT, pair)
            held = {
                at: _receive(held, [pairs[at] for pairs in sent], size, length, costs) for at in staffed[number + 1]
            }

    with costs.working(SERVER):
        total = _sum_so_far({at: costs.send(CLIENT, SERVER, pair) for at, pair in held.items()}, size, costs)
        total = (total - sum(masks[client].astype(np.int64) for client in survivors)) % _PRIME
        costs.operations["vector operations"] += clients + len(survivors)
    return Outcome(np.where(total > ROOM, total - _PRIME, total), tuple(survivors), costs)


def default_group_size(clients: int) -> int:
    return max(4, 2 * math.floor(math.log2(clients) / 2 + 0.5))


def _deal(masked: np.ndarray, size: int, costs: Costs) -> np.ndarray:
    """A sender's pair of values for each place of the next group. The first values' mean is the masked input."""
    offsets = _random(size, len(masked))
    offsets[-1] = -offsets[:-1].sum(axis=0)
    values = (masked + offsets) % _PRIME
    costs.operations["vector operations"] += size
    return np.stack([values, _product(_coding(size), values, costs)], axis=1).astype(np.uint32)


def _receive(
    held: Mapping[int, np.ndarray], pairs: list[np.ndarray], size: int, length: int, costs: Costs
) -> np.ndarray:
    """A receiver's own pair: the sum that the senders' group `held`, plus what they dealt to it."""
    total = np.zeros((2, length), np.int64) + (_sum_so_far(held, size, costs) if held else 0)
    costs.operations["vector operations"] += 2 * len(pairs)
    return (sum(pairs, total) % _PRIME).astype(np.uint32)


def _sum_so_far(held: Mapping[int, np.ndarray], size: int, costs: Costs) -> np.ndarray:
    known = [(half * size + at + 1, pair[half]) for half in (0, 1) for at, pair in held.items()][:size]
    points, values = zip(*known, strict=True)
    return _product(_mean_weights(points, size), np.stack(values).astype(np.int64), costs)[0]


@functools.cache
def _coding(size: int) -> np.ndarray:
    """The matrix from a polynomial's values at 1 to g to those at g + 1 to 2g."""
    return np.array([interpolation(range(1, size + 1), size + at + 1, _PRIME) for at in range(size)])


@functools.lru_cache(1024)
def _mean_weights(points: tuple[int, ...], size: int) -> np.ndarray:
    """The row from a polynomial's values at `points` to its mean over 1 to g."""
    weights = np.array([interpolation(points, at + 1, _PRIME) for at in range(size)])
    return weights.sum(axis=0, keepdims=True) % _PRIME * pow(size, -1, _PRIME) % _PRIME


def _product(matrix: np.ndarray, rows: np.ndarray, costs: Costs) -> np.ndarray:
    """A matrix product in the field. With the matrix cut into halves of 16 bits, no sum passes 63."""
    costs.operations["vector operations"] += matrix.size
    high, low = (np.einsum("ij,jk->ik", half, rows) for half in np.divmod(matrix, 2**16))
    return (high % _PRIME * 2**16 + low % _PRIME) % _PRIME


def _random(*shape: int) -> np.ndarray:
    """Field elements from the operating system's generator."""
    values = np.frombuffer(secrets.token_bytes(4 * math.prod(shape)), np.uint32).astype(np.int64) >> 1
    if (outside := values == _PRIME).any():
        values[outside] = _random(int(outside.sum()))
    return values.reshape(shape)
