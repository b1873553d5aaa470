"""A client's part in FedMA: retrain the layers from one upwards, and upload that one."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.matching._common import Chain
from fedjax_lib.algorithms.matching.fedma.passes import Pass


def retraining(solver: fj.Solver, chain: Chain, index: int) -> dict[str, Any]:
    """The hooks of a client that trains above the fused layers, which are the first `index`."""
    if index == 0:
        return {"solver": solver, "local_init": solver.start, "step": solver.step}
    solver = _freezing(solver, chain, index)

    def send(state: fj.State, client: fj.Client) -> fj.Message:
        current: Pass = state.server["current"]
        layers = current.below_own(index, client.memory["layers"][index - 1 :], client.id)
        active = current.matchings[index - 1].active
        return {"params": chain.join(layers, state.params), "model_state": None, "chain": chain, "active": active}

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        local, gradient = solver.gradient(local, batch)
        # An empty slot is not silent under every activation, and nothing may learn to read it.
        layers = chain.split(gradient)
        layers[index] = chain.layers[index].mask_inputs(layers[index], local.received["active"])
        return solver.descend(local, chain.join(layers, gradient))

    return {"solver": solver, "send": send, "local_init": solver.start, "step": step}


def upload(task: fj.Task, index: int, local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
    """Layer `index` travels, with the class counts if it is the last. The client keeps those above."""
    chain: Chain = local.received["chain"]
    layers = chain.split(local.params)
    counts = _class_counts(task, local.params, client) if index == len(chain.hidden) else None
    reply = fj.Reply(auxiliary=layers[index], statistics=counts, metrics={"train_loss": local.mean_loss})
    return reply, {"layers": [*client.memory["layers"][:index], *layers[index + 1 :]]}


def layer_bytes(current: Pass, index: int, itemsize: int, fresh: bool) -> tuple[fj.Scalar, fj.Scalar]:
    """What would travel down and up: no empty slots, and only the newest fused layer with the client's assignment.

    If clients draw `fresh` initial models, the very first round sends nothing.
    """
    layers = current.chain.layers
    widths: list[fj.Scalar] = [1, *(matching.active.sum() for matching in current.matchings)]
    up = itemsize * layers[index].size(layers[index].width, widths[index])
    if index > 0:
        return itemsize * layers[index - 1].size(widths[index], widths[index - 1]) + 4 * layers[index - 1].width, up
    down = itemsize * current.chain.size([layer.width for layer in layers[:-1]])
    return jnp.where(fresh & (current.finished == 0), 0, down), up


def _freezing(solver: fj.Solver, chain: Chain, index: int) -> fj.Solver:
    """A solver that neither moves the first `index` layers nor differentiates through them."""
    task = solver.task

    def frozen(tree: fj.PyTree) -> fj.PyTree:
        flags = [jax.tree.map(lambda _, i=i: i < index, layer.leaves) for i, layer in enumerate(chain.layers)]
        return chain.join(flags, tree)

    def loss(model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> jax.Array | fj.Forward:
        layers = chain.split(model)
        return task.loss(chain.join([*trees.held(layers[:index]), *layers[index:]], model), batch, key)

    def optimizer(*moment: jax.Array | None) -> optax.GradientTransformation:
        return optax.partition({False: solver.optimizer(*moment), True: optax.set_to_zero()}, frozen)

    return dataclasses.replace(solver, task=dataclasses.replace(task, loss=loss), optimizer=optimizer)


def _class_counts(task: fj.Task, params: fj.PyTree, client: fj.Client) -> jax.Array:
    """For each output, the client's examples or tokens of that class. Without classes, all of its examples."""
    sample = client.data.sample()
    *places, outputs = task.shapes_of("predict", task.join(fj.Model(params)), sample).shape
    labels = sample.get("y", sample.get("x"))
    if outputs == 1 or labels is None or labels.shape not in (tuple(places), (*places, 1)):
        return jnp.full(outputs, client.size, jnp.int32)

    def count(so_far: jax.Array, batch: fj.Batch) -> jax.Array:
        labels = batch["y"] if "y" in batch else batch["x"][:, 1:]
        hits = labels.reshape(len(labels), -1, 1) == jnp.arange(outputs)
        return so_far + jnp.sum(hits & batch["mask"][:, None, None], axis=(0, 1), dtype=jnp.int32)

    return client.visit(count, jnp.zeros(outputs, jnp.int32), client.work.batch_size)
