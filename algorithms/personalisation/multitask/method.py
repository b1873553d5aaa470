"""Multi-task learning with learned relations. Our reading of Smith et al., arXiv 1705.10467."""

from functools import partial
from typing import Unpack

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.personalisation._common.personal_models import Adaptation, remembering
from fedjax_lib.algorithms.personalisation._common.proximal import anchored, step_size
from fedjax_lib.algorithms.personalisation.multitask.covariance import Relations, fit_relations, unrelated


@fj.tunable("learning_rate", "lam")
def multitask(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    lam: fj.Scalar = 1e-3,
    epsilon: fj.Scalar = 1e-2,
    learn_relations: bool = True,
    adaptation_steps: int = 20,
    adaptation_batch_size: int = 20,
    **options: Unpack[fj.ClientOptions],
) -> fj.Algorithm:
    """Every client has a model of its own, and the server learns whose models resemble whose.

        objective:  sum_k F_k(w_k) + lam / 2 trace(W Omega^-1 W^T),  where W has a column for each client
        client:     w_k <- (w_k - lr g(w_k) - lr lam sum_{j != k} P_kj w_j) / (1 + lr lam P_kk),  P = Omega^-1
        server:     Omega = (W^T W + epsilon I)^(1/2), divided by its trace

    It suits few clients. `state.server["relations"].omega` starts at `I / K`. There is no global model. A new client
    starts at the mean of the models, `state.params`, and is pulled towards that.

    Travels: a mixture of the other clients' models and a strength down; the difference of the client's own from it up.
    Clients keep: a personal model.
    Server holds: every client's last model, and their relations `Omega`, one for each pair.
    Departures: this is our reading: the paper's solver, MOCHA, works in the dual and needs convex losses.

    Args:
        lam: The strength of the coupling, lambda: 0 is local training.
        epsilon: Keeps Omega invertible. The smaller it is, the harder like models are held together.
        learn_relations: Without it Omega stays as it starts, which is local training with weight decay.
        adaptation_steps: The steps that a client which has never trained takes, to predict.
        adaptation_batch_size: The examples of each of those steps.
    """
    checks.number("lam", lam, at_least=0)
    checks.number("epsilon", epsilon, above=0)
    base = fj.averaging(task, learning_rate, weighting="uniform", **options)

    def initial_models(setup: fj.Setup) -> fj.PyTree:
        return jax.tree.map(lambda leaf: jnp.repeat(leaf[None], setup.data.participants, axis=0), setup.params)

    def initial_relations(setup: fj.Setup) -> Relations:
        return unrelated(jnp.asarray(setup.data.train.sizes)[: setup.data.participants] > 0)

    def anchor_of(state: fj.State, client: jax.Array) -> dict[str, fj.PyTree]:
        """The penalty as one client sees it: a pull of some strength towards a mixture of the other models."""
        shares, strength = state.server["relations"].pull_on(client)
        return {"params": _mix(shares, state.server["models"]), "strength": strength}

    def send(state: fj.State, client: fj.Client) -> fj.Message:
        return {**base.send(state, client), **anchor_of(state, client.id)}

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        sent = jax.vmap(anchor_of, (None, 0))(state, inbox.cohort.clients)["params"]
        returned = trees.add(sent, inbox.rows.delta)
        models = trees.put(state.server["models"], inbox.repliers, returned)
        relations = state.server["relations"]
        if learn_relations:
            rows = jax.vmap(lambda model: ravel_pytree(trees.widen(model))[0])(models)
            relations = fit_relations(rows, relations.members, epsilon)
        model_state = state.model_state if inbox.combined.model_state is None else inbox.combined.model_state
        state = state.with_model(fj.Model(_mix(relations.even_shares, models), model_state))
        return state.with_server(models=models, relations=relations)

    def anchor(message: fj.Message, own: fj.PyTree) -> tuple[fj.PyTree, fj.Scalar]:
        return message["params"], lam * message["strength"]

    method = anchored(base, step_size(learning_rate, options), anchor).extend(
        server_state={"models": initial_models, "relations": initial_relations},
        channel=base.channel.keeping(lambda reply, _: fj.Reply(reply.delta)),
        send=send,
        server_update=server_update,
        global_model=lambda state: None,
    )
    return method.build("multitask").varied(partial(remembering, Adaptation(adaptation_steps, adaptation_batch_size)))


def _mix(shares: jax.Array, models: fj.PyTree) -> fj.PyTree:
    # The server adds a reply to the mixture that it sent, so both products must agree, also on an accelerator.
    return jax.tree.map(lambda rows: jnp.tensordot(shares, rows, 1, precision="highest").astype(rows.dtype), models)
