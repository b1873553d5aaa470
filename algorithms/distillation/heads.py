"""A model's head apart from its body, and the parts of a model that clients may keep to themselves."""

import jax

from fedjax_lib.core.client import Client
from fedjax_lib.core.exchange import Memory
from fedjax_lib.core.local import Local
from fedjax_lib.core.messages import Reply
from fedjax_lib.core.method import Method, Setup
from fedjax_lib.core.state import State
from fedjax_lib.core.task import Task
from fedjax_lib.core.types import Batch, PyTree


def head_of(task: Task, params: PyTree, sample: Batch) -> PyTree:
    """`params`, which may already lack some leaves, with None for those that the head does not read."""
    in_head = task.in_head(task.init(jax.random.key(0), sample), sample)
    return jax.tree.map(lambda kept, leaf: leaf if kept else None, in_head, params)


def filled(part: PyTree, rest: PyTree) -> PyTree:
    """`part`, with the leaves of `rest` where it has None."""
    return jax.tree.map(lambda own, other: other if own is None else own, part, rest, is_leaf=lambda x: x is None)


def keeping_private(method: Method, *, body: bool) -> Method:
    """`method`, whose clients keep their untrained model state, and if `body` all that comes before the head."""
    task = method.task

    def shared(params: PyTree, sample: Batch) -> PyTree:
        return head_of(task, params, sample) if body else params

    def private(params: PyTree, model_state: PyTree, sample: Batch) -> dict[str, PyTree]:
        rest = jax.tree.map(lambda leaf, sent: leaf if sent is None else None, params, shared(params, sample))
        return {"params": rest, "model_state": model_state}

    def own_model(common: PyTree, client: Client) -> dict[str, PyTree]:
        kept = client.memory["private"]
        return {**kept, "params": filled(common, kept["params"])}

    def start_optimizer(setup: Setup) -> PyTree:
        return method.server_state["optimizer"](setup.replace(params=shared(setup.params, setup.data.sample())))

    def local_init(message: dict[str, PyTree], client: Client) -> Local:
        return method.local_init({**message, **own_model(message["params"], client)}, client)

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        (reply, memory), sample = method.reply(local, client), client.data.sample()
        kept = private(local.params, local.model_state, sample)
        return reply.replace(delta=shared(reply.delta, sample), model_state=None), {**memory, "private": kept}

    def personal_model(state: State, client: Client) -> PyTree:
        return task.layout.join(**own_model(state.params, client))

    return method.extend(
        server_model=lambda setup: (shared(setup.params, setup.data.sample()), None),
        server_state={"optimizer": start_optimizer},
        client_state={"private": lambda setup: private(setup.params, setup.model_state, setup.data.sample())},
        local_init=local_init,
        reply=reply,
        global_model=lambda state: None,
        personal_model=personal_model,
    )
