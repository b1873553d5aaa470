"""pFedHN. Shamsian et al., Personalized Federated Learning using Hypernetworks, arXiv 2103.04628."""

from collections.abc import Sequence
from typing import Any

import jax

from fedjax_lib.core import checks, trees
from fedjax_lib.core.algorithm import Algorithm
from fedjax_lib.core.averaging import averaging
from fedjax_lib.core.client import Client
from fedjax_lib.core.exchange import Inbox, Memory
from fedjax_lib.core.local import Local
from fedjax_lib.core.messages import Channel, Reply
from fedjax_lib.core.method import Setup
from fedjax_lib.core.optimizers import per_round
from fedjax_lib.core.state import State
from fedjax_lib.core.task import Task
from fedjax_lib.core.types import PyTree, Rate, Scalar
from fedjax_lib.models.hypernetwork import Hypernetwork, mlp_hypernetwork


def pfedhn(
    task: Task,
    learning_rate: Rate = 5e-3,
    *,
    momentum: Scalar = 0.9,
    weight_decay: Scalar = 5e-5,
    clip_norm: Scalar | None = 50.0,
    server_learning_rate: Rate = 1e-2,
    server_momentum: Scalar = 0.9,
    server_weight_decay: Scalar = 1e-3,
    server_clip_norm: Scalar | None = 50.0,
    embedding_size: int | None = None,
    hidden: Sequence[int] = (100, 100, 100, 100),
    move_all_embeddings: bool = False,
    hypernetwork: Hypernetwork | None = None,
) -> Algorithm:
    """A hypernetwork on the server generates each client's model from a learned embedding.

        down:    theta = H(e_k; phi)
        client:  theta' = local SGD from theta
        server:  descend in (phi, e_k) on ||H(e_k; phi) - theta'||^2 / 2, with theta' held fixed

    The paper samples one client a round for 50 steps; a larger cohort averages the gradients. Its algorithm
    box has the opposite sign, a misprint. There is no global model: `state.params` holds the hypernetwork and
    the embeddings. Untrained model state stays with each client.

    Args:
        server_momentum: The momentum of the server's SGD.
        server_weight_decay: The weight decay of the hypernetwork and the embeddings.
        server_clip_norm: The largest norm of the server's gradient.
        embedding_size: By default one more than a quarter of the number of clients.
        hidden: The hypernetwork's layers. It has about `hidden[-1]` times the model's parameters.
        move_all_embeddings: Lets momentum and decay move the embeddings of absent clients too, as the
            authors' code does.
        hypernetwork: One of your own, in place of the MLP.
    """
    base = averaging(task, learning_rate, momentum=momentum, weight_decay=weight_decay, clip_norm=clip_norm)
    network = hypernetwork or mlp_hypernetwork(hidden)
    optimizer = per_round(
        "server_", "sgd", server_learning_rate, momentum=server_momentum, weight_decay=server_weight_decay
    )
    if server_clip_norm is not None:
        checks.number("server_clip_norm", server_clip_norm, above=0)
    if embedding_size is not None:
        checks.count("embedding_size", embedding_size)

    def server_model(setup: Setup) -> tuple[PyTree, None]:
        clients, (table_key, network_key) = setup.data.num_clients, jax.random.split(setup.key)
        table = jax.random.normal(table_key, (clients, embedding_size or 1 + clients // 4))
        return {"hypernetwork": network.init(network_key, table[0], setup.params), "embeddings": table}, None

    def start_optimizers(setup: Setup) -> dict[str, PyTree]:
        return {name: optimizer(setup.round).init(part) for name, part in server_model(setup)[0].items()}

    def generate(params: PyTree, client: jax.Array) -> PyTree:
        return network.apply(params["hypernetwork"], trees.take(params["embeddings"], client))

    def local_init(message: dict[str, PyTree], client: Client) -> Local:
        return base.local_init({**message, **client.memory}, client)

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        return base.reply(local, client)[0].replace(model_state=None), {"model_state": local.model_state}

    def server_update(state: State, inbox: Inbox) -> State:
        shares = trees.safe_divide(inbox.weights, inbox.weights.sum())
        errors = jax.vmap(trees.scale)(inbox.replies.delta, -shares)  # type: ignore[union-attr]
        _, pull_back = jax.vjp(lambda params: jax.vmap(generate, (None, 0))(params, inbox.cohort.clients), state.params)
        (gradient,) = pull_back(errors)
        if server_clip_norm is not None:
            gradient = trees.clip(gradient, server_clip_norm)
        moved: dict[str, Any] = {}
        for name, part in state.params.items():
            updates, moments = optimizer(state.round).update(gradient[name], state.server["optimizer"][name], part)
            moved[name] = trees.add(part, updates), moments
        if not move_all_embeddings:
            before = state.params["embeddings"], state.server["optimizer"]["embeddings"]
            moved["embeddings"] = trees.put(
                before, inbox.repliers, trees.take(moved["embeddings"], inbox.cohort.clients)
            )
        params, moments = ({name: pair[index] for name, pair in moved.items()} for index in (0, 1))
        return state.replace(params=params).with_server(optimizer=moments)

    def personal_model(state: State, client: Client) -> PyTree:
        return task.layout.join(generate(state.params, client.id), client.memory["model_state"])

    return base.extend(
        server_model=server_model,
        server_state={"optimizer": start_optimizers},
        client_state={"model_state": lambda setup: setup.model_state},
        channel=Channel("uniform", keep_replies=True),
        send=lambda state, client: {"params": generate(state.params, client.id)},
        local_init=local_init,
        reply=reply,
        server_update=server_update,
        global_model=lambda state: None,
        personal_model=personal_model,
    ).build("pfedhn")
