"""What FedMA's server knows as it moves up through the layers, pass after pass.

Shapes are fixed: each global layer has spare slots, and grows by filling them. So a pass compiles nothing new.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.matching._common import Chain, Weights
from fedjax_lib.algorithms.matching.fedma.fusion import Matching


class Pass(fj.Record):
    """The pass under way, in `state.server["current"]`. `state.params` is the outcome of the last whole one.

    Attributes:
        chain: The model's layers.
        finished: The number of passes before this one.
        layer: The layer that clients upload next.
        members: The clients that have replied in all its rounds.
        fused: The global hidden layers. Only those below `layer` are of this pass.
        matchings: Their matchings.
        published: The matchings of `state.params`.
    """

    chain: Chain
    finished: jax.Array
    layer: jax.Array
    members: jax.Array
    fused: tuple[Weights, ...]
    matchings: tuple[Matching, ...]
    published: tuple[Matching, ...]

    @classmethod
    def first(cls, chain: Chain, params: fj.PyTree, clients: int, spare_units: int) -> tuple[fj.PyTree, "Pass"]:
        """`params` with its spare slots, and a pass in which every client starts from it."""
        slots = [jnp.arange(min(layer.width + spare_units, layer.width * clients)) for layer in chain.hidden]
        matchings = tuple(
            Matching(jnp.tile(jnp.arange(layer.width, dtype=jnp.int32), (clients, 1)), places < layer.width)
            for layer, places in zip(chain.hidden, slots, strict=True)
        )
        params = chain.pick(params, slots)
        zero = jnp.zeros((), jnp.int32)
        fused = tuple(chain.split(params)[:-1])
        return params, cls(chain, zero, zero, jnp.ones(clients, bool), fused, matchings, matchings)

    def sliced(self, params: fj.PyTree, client: jax.Array) -> fj.PyTree:
        """The network of the client's own widths, out of the global `params`."""
        return self.chain.pick(params, [trees.take(matching.assignments, client) for matching in self.published])

    def below_own(self, index: int, own: Sequence[Weights], client: jax.Array) -> list[Weights]:
        """The fused layers below `index`, and from there on the client's `own`, moved to read them."""
        reading = self.chain.layers[index].pick_inputs(own[0], self.matchings[index - 1].owners(client))
        return [*self.fused[:index], reading, *own[1:]]

    def after_hidden(self, index: int, fused: Weights, matching: Matching, replied: jax.Array) -> "Pass":
        return self.replace(
            layer=self.layer + 1,
            members=replied,
            fused=(*self.fused[:index], fused, *self.fused[index + 1 :]),
            matchings=(*self.matchings[:index], matching, *self.matchings[index + 1 :]),
        )

    def after_output(self, replied: jax.Array) -> "Pass":
        """The next pass. A client that left this one has no assignments, and borrows those of one that stayed."""
        lender = jnp.where(replied, jnp.arange(len(replied)), replied.argmax())
        return self.replace(
            finished=self.finished + 1,
            layer=jnp.zeros_like(self.layer),
            members=jnp.ones_like(replied),
            published=tuple(each.replace(assignments=each.assignments[lender]) for each in self.matchings),
        )

    def growth(self) -> dict[str, jax.Array]:
        """The global model's parameters as a multiple of a client's, and the free slots of its fullest layer."""
        widths = [matching.active.sum(dtype=float) for matching in self.published]
        free = [len(matching.active) - width for matching, width in zip(self.published, widths, strict=True)]
        own_size = float(self.chain.size([layer.width for layer in self.chain.hidden]))
        return {"model_size": jnp.asarray(self.chain.size(widths) / own_size), "free_units": jnp.array(free or 0).min()}


def trimmed(algorithm: fj.Algorithm, state: fj.State) -> fj.PyTree:
    """FedMA's global model without its empty slots. `algorithm.task` runs it, as does a module of its widths."""
    current: Pass = state.server["current"]
    units = [np.flatnonzero(matching.active) for matching in current.published]
    return current.chain.pick(algorithm.global_model(state), units)
