"""VHFL. How global observation works in Federated Learning, arXiv 2112.01039."""

import numbers
from collections.abc import Sequence
from typing import TypeVar, Unpack

import jax
import jax.numpy as jnp
from flax import linen as nn

import fedjax_lib as fj
from fedjax_lib import checks, models, trees
from fedjax_lib.algorithms.splitting.vhfl.server_columns import Columns, ServerInputs, held_inputs, with_encoder
from fedjax_lib.core.placement.devices import Execution, replicate
from fedjax_lib.core.tasks.task import require_task

_USUAL_RATE = fj.DefaultRate(0.05)
_HasModel = TypeVar("_HasModel", fj.Local, fj.Model, fj.Setup, fj.State)


@fj.tunable("learning_rate")
def vhfl(
    task: fj.Task,
    learning_rate: fj.Rate = _USUAL_RATE,
    *,
    server_columns: Columns | None = None,
    embedding_size: int = 4,
    encoder: Sequence[int] | nn.Module = (32,),
    encoder_learning_rate: fj.Rate | None = None,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """FedAvg in which the server has features `Z_k` of each client's examples, and shares only an embedding of them.

        server:  U_k = enc(v, Z_k)
        client:  in each step, with U_k fixed:   G_k[batch] += dL/dU_k[batch];   w_k <- w_k - lr dL/dw
        server:  w <- sum_k p_k w_k;   v <- v - lr_0 sum_k p_k G_k dU_k/dv

    The data and the task are those of all columns. The clients' model gets `U_k`, and then zeros, in place of the
    server's inputs. The global model is both parts, and reads whole examples. `uplink` takes links that lose uploads:
    `w_k` and `G_k` are lost together. `G_k` leaks labels, and a wide embedding leaks the server's features.

    Travels: the model and `U_k` down; the model's change and `G_k` up.
    Clients keep: nothing.
    Server holds: the model, its columns, and the encoder `v`, which is never sent.
    Departures: the rule is our reading of the paper's abstract. The simulator takes `G_k dU_k/dv` batch by batch,
        which is the same sum, and counts the bytes of `U_k` and `G_k`.

    Args:
        server_columns: The server's columns: a table's by name, or any by index. An image's are columns of pixels.
            By default the second half.
        embedding_size: The numbers that stand for an example's server columns; at most as many as their inputs. At 0
            this is FedAvg without those columns.
        encoder: The hidden widths of the server's MLP. In Python also any Flax module, which runs in inference mode
            on examples with zeros in the clients' columns.
        encoder_learning_rate: `lr_0`; by default half of the clients' step size. It decays with that. `G_k` is a sum
            over steps, so lower it when they are many.
    """
    _check_columns(server_columns)
    checks.count("embedding_size", embedding_size, at_least=0)
    checks.rate("encoder_learning_rate", 0 if encoder_learning_rate is None else encoder_learning_rate)
    require_task(task)
    if task.augment is not None:
        raise fj.UsageError(
            "The task's augmentation could move inputs between the server and the clients. Leave it out."
        )
    joint = with_encoder(task, _encoder_task(encoder, embedding_size), embedding_size)
    base = fj.averaging(joint, learning_rate, weighting=weighting, **options)

    def encoder_rate(round_index: jax.Array) -> jax.Array:
        decay = options.get("learning_rate_decay", 1)
        if encoder_learning_rate is None:
            return jnp.asarray(0.5 * fj.rate_at(learning_rate, decay, round_index))
        return jnp.asarray(fj.rate_at(encoder_learning_rate, decay, round_index))

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        optimizer = base.solver.optimizer(client.round).init(message["params"]["federated"])
        local = base.local_init(message, client).replace(optimizer=optimizer)
        return local.with_scratch(encoder_gradient=trees.zeros_like(trees.widen(message["params"]["encoder"])))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        local, gradient = base.solver.gradient(local, batch)
        moved = base.solver.descend(_federated(local), gradient["federated"])
        total = trees.add(local.scratch["encoder_gradient"], gradient["encoder"])
        return _rejoined(moved, local).with_scratch(encoder_gradient=total)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        own = _federated(local)
        return reply.replace(
            delta=reply.delta["federated"],
            model_state=own.model_state,
            auxiliary=local.scratch["encoder_gradient"],
            wire_bytes=plus_embeddings(trees.size_in_bytes(own.model), local.model_state, client),
        ), memory

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        state = _rejoined(base.server_update(_federated(state), inbox), state)
        encoder = trees.add(state.params["encoder"], inbox.combined.auxiliary, -encoder_rate(state.round))
        return state.replace(params={**state.params, "encoder": encoder})

    def message_bytes(message: fj.Message, client: fj.Client) -> jax.Array:
        return plus_embeddings(trees.size_in_bytes(_federated(fj.Model.of(message))), message["model_state"], client)

    def plus_embeddings(size: int, model_state: fj.PyTree, client: fj.Client) -> jax.Array:
        """`size`, and the bytes of one embedding for each of the client's examples."""
        number = jnp.dtype(task.compute_dtype or jax.eval_shape(client.data.sample)["x"].dtype).itemsize
        return (client.size * model_state["holding"].width).astype(jnp.uint32) * number + size

    def find_columns(state: fj.State, data: fj.FederatedData, key: fj.Key) -> fj.State:
        held = held_inputs(server_columns, jax.eval_shape(data.sample)["x"], data.about.encoding)
        holding = replicate(ServerInputs.of(held, embedding_size), Execution(data.mesh))
        return state.replace(model_state={**state.model_state, "holding": holding})

    return base.extend(
        server_state={"optimizer": lambda setup: base.server_state["optimizer"](_federated(setup))},
        uploads=(fj.Role.AUXILIARY,),
        local_init=local_init,
        step=step,
        reply=reply,
        server_update=server_update,
        message_bytes=message_bytes,
        channel=base.channel.having(fj.Trait.UPLOADS_BY_EXAMPLE),
        prepare=find_columns,
    ).build("vhfl")


def _federated(whole: _HasModel) -> _HasModel:
    return whole.replace(params=whole.params["federated"], model_state=whole.model_state["federated"])


def _rejoined(part: _HasModel, whole: _HasModel) -> _HasModel:
    return part.replace(
        params={**whole.params, "federated": part.params},
        model_state={**whole.model_state, "federated": part.model_state},
    )


def _encoder_task(encoder: Sequence[int] | nn.Module, embedding_size: int) -> fj.Task | None:
    if isinstance(encoder, Sequence):
        for width in encoder:
            checks.count("encoder", width)
        encoder = models.MLP(embedding_size, tuple(encoder))
    try:
        return fj.regression(encoder) if embedding_size else None
    except fj.UsageError:
        raise fj.UsageError(f"encoder must be a list of widths or a Flax module; got {encoder!r:.60}.") from None


def _check_columns(columns: Columns | None) -> None:
    is_list = isinstance(columns, Sequence) and not isinstance(columns, str)
    if columns is not None and not (is_list and all(isinstance(each, str | numbers.Integral) for each in columns)):
        raise fj.UsageError(
            f'server_columns must be a list of names or indices, such as ["temp"]; got {columns!r:.60}.'
        )
