"""A table of word embeddings in transit: projected onto few directions, and what it gives away."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

import fedjax_lib as fj
from fedjax_lib import parts, trees
from fedjax_lib.algorithms.splitting.vertical.leakage import auc
from fedjax_lib.core.tasks.layers import path_of


class Factors(NamedTuple):
    """A table as its rows' coordinates in a basis, about a mean row."""

    coordinates: jax.Array
    basis: jax.Array
    mean: jax.Array

    @property
    def table(self) -> jax.Array:
        return jnp.matmul(self.coordinates, self.basis.T, precision="highest") + self.mean


@jax.default_matmul_precision("highest")  # A reply is the small difference of two rebuilt tables.
def factorise(table: jax.Array, rank: int) -> Factors:
    """The table in its `rank` principal directions. Row 0 is the padding token's, and has no say in them."""
    mean = table[1:].mean(axis=0)
    centred = trees.widen(table - mean)
    scatter = centred[1:].T @ centred[1:]
    fixed = jax.lax.stop_gradient(scatter)
    values, vectors = (each[..., ::-1] for each in jnp.linalg.eigh(fixed))
    kept = vectors[:, :rank]
    rest = vectors[:, rank:]
    # This adds zero, and gives the span its derivative. That of `eigh` divides by the gaps among the discarded values
    # too, which are zero in a table that was projected before.
    basis = kept + rest @ trees.safe_divide(rest.T @ (scatter - fixed) @ kept, values[:rank] - values[rank:, None])
    return Factors((centred @ basis).astype(table.dtype), basis.astype(table.dtype), mean)


def projecting(method: fj.Method, rank: int | None, dropped: int) -> fj.Method:
    """`method`, whose table travels both ways at `rank`, and loses `dropped` leading directions once, at the start.

    Replies are averaged as rebuilt tables, since their bases differ. The server keeps the table that it sends.
    """
    assert method.server_model is not None
    server_model = method.server_model

    def first_table(setup: fj.Setup) -> jax.Array:
        table = table_of(server_model(setup)[0])
        if (rank or 1) > table.shape[1] or dropped >= table.shape[1]:
            raise fj.UsageError(
                f"rank must be at most the embeddings' width, {table.shape[1]}, and dropped_components below it; "
                f"got {rank} and {dropped}."
            )
        leading = factorise(table, dropped)
        return table - jnp.matmul(leading.coordinates, leading.basis.T, precision="highest")

    def first_model(setup: fj.Setup) -> tuple[fj.PyTree, fj.PyTree]:
        params, model_state = server_model(setup)
        table = first_table(setup)
        return _with_table(params, table if rank is None else factorise(table, rank).table), model_state

    if rank is None:
        return method.extend(server_model=first_model)

    def send(state: fj.State, client: fj.Client) -> fj.Message:
        message = method.send(state, client)
        return {**message, "params": _with_table(message["params"], state.server["factors"])}

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        params = jax.tree.map(lambda x: x.table if _is_factors(x) else x, message["params"], is_leaf=_is_factors)
        return method.local_init({**message, "params": params}, client)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = method.reply(local, client)
        received = table_of(local.received["params"])
        factors = factorise(received + table_of(reply.delta), rank)
        size = trees.size_in_bytes(reply.replace(delta=_with_table(reply.delta, factors)).payload())
        return reply.replace(delta=_with_table(reply.delta, factors.table - received), wire_bytes=size), memory

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        state = method.server_update(state, inbox)
        factors = factorise(table_of(state.params), rank)
        return state.replace(params=_with_table(state.params, factors.table)).with_server(factors=factors)

    return method.extend(
        server_model=first_model,
        server_state={"factors": lambda setup: factorise(first_table(setup), rank)},
        send=send,
        local_init=local_init,
        reply=reply,
        server_update=server_update,
    )


def measuring_exposure(method: fj.Method) -> fj.Method:
    """`method` with the metric "exposure", for `algorithm.varied`: how well a reply shows which words a client used.

    It is the AUC of the distance that a word's row has moved, as a test of whether the word was in the round's batches:
    1 gives the client's vocabulary away, and 0.5 says nothing. It is taken before any uplink transform.
    """

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        local = method.local_init(message, client)
        return local.with_scratch(used=jnp.zeros(len(table_of(local.params)), bool))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        used = local.scratch["used"].at[jnp.where(batch["mask"][:, None], batch["x"], 0)].max(True)
        return method.step(local.with_scratch(used=used), batch)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = method.reply(local, client)
        moved = jnp.sum(jax.lax.stop_gradient(trees.widen(table_of(reply.delta))) ** 2, axis=1)
        is_word = jnp.arange(len(moved)) > 0  # Row 0 is the padding token's.
        return reply.with_metrics(exposure=auc(moved, local.scratch["used"], is_word).values), memory

    return method.extend(metrics=("exposure",), local_init=local_init, step=step, reply=reply)


def table_of(params: fj.PyTree) -> jax.Array:
    """The parameter that is named "embedding", as Flax names it, outside any private copy."""
    found = jax.tree.leaves(parts.only(params, _is_table(params)))
    if len(found) != 1:
        raise fj.UsageError(
            f'This needs one shared table of words, a parameter named "embedding"; the model has {len(found)}. '
            "Use a text model, such as models.SentenceClassifier."
        )
    return found[0]


def _is_table(params: fj.PyTree) -> fj.PyTree:
    def test(keys: KeyPath, leaf: jax.Array) -> bool:
        names = path_of(keys).split("/")
        return names[-1] == "embedding" and names[0] != "private"

    return jax.tree.map_with_path(test, params)


def _with_table(params: fj.PyTree, table: jax.Array | Factors) -> fj.PyTree:
    return jax.tree.map(lambda is_table, leaf: table if is_table else leaf, _is_table(params), params)


def _is_factors(node: object) -> bool:
    return isinstance(node, Factors)
