"""A protocol on the host, called from inside a compiled round."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base.types import Count, PyTree
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.exchange.uplink import Arrivals
from fedjax_lib.secure.masking import Summed
from fedjax_lib.secure.protocol import SERVER, Aborted, Costs, Outcome


def sum_on_host(
    protocol: Callable[..., Outcome], arrivals: Arrivals, rows: list[jax.Array], **numbers: Count
) -> Summed:
    """Run `protocol(inputs, dropouts=..., **numbers)` among the members who were asked.

    The call counts as pure: the protocol's secrets cancel, so its sum and its traffic do not depend on them.
    """
    inputs = jnp.concatenate([each.reshape(len(each), -1) for each in rows], axis=1)

    def run(*arguments: PyTree) -> tuple[np.ndarray, np.bool_, ByteCount, ByteCount]:
        inputs, asked, responds, numbers = jax.tree.map(np.asarray, arguments)
        total = np.zeros(inputs.shape[1])
        costs = Costs()
        aborted = False
        if asked.any():
            dropouts = np.flatnonzero(~responds[asked]).tolist()
            whole = jax.tree.map(int, numbers)
            try:
                total, _, costs = protocol(inputs[asked], dropouts=dropouts, **whole)
            except Aborted as error:
                costs = error.costs
                aborted = True
        down = costs.sent[SERVER]
        return total.astype(np.int32), np.bool_(aborted), _count(costs.sent.total() - down), _count(down)

    shapes = jax.eval_shape(lambda: (inputs[0], np.False_, _count(0), _count(0)))
    arguments = inputs, arrivals.members.asked, arrivals.members.responds, numbers
    total, aborted, up, down = jax.pure_callback(run, shapes, *arguments, vmap_method="sequential")
    parts = jnp.split(total, list(itertools.accumulate(each[0].size for each in rows[:-1])))
    return Summed([part.reshape(each.shape[1:]) for part, each in zip(parts, rows, strict=True)], aborted, up, down)


def _count(size: int) -> ByteCount:
    return ByteCount(np.float32(size), np.uint32(size % 2**32))
