"""SCAFFOLD. Karimireddy et al., Stochastic Controlled Averaging for Federated Learning, arXiv 1910.06378."""

from typing import Literal, Unpack

import jax

import fedjax_lib as fj
from fedjax_lib import checks, trees


def correction(objective: fj.Objective) -> jax.Array:
    """The loss term whose gradient is `c - c_k`."""
    return trees.dot(objective.params, objective.local.scratch["correction"])


@fj.tunable("learning_rate")
def scaffold(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    control: Literal["steps", "full_gradient"] = "steps",
    weighting: fj.Weighting = "uniform",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Control variates turn each client's gradient towards the population's.

        local:   v <- v - lr (g(v) - c_k + c)
        client:  c_k <- the mean of g over its steps
        server:  w <- w + mean_S (w_k - w);   c <- c + (1/K) sum_S (change of c_k)

    `K` counts the clients that have examples.

    Travels: the model and the server's control down; the changes of the model and of the client's control up.
    Clients keep: a control `c_k`, of the model's size.
    Server holds: the model and a control `c`.
    Departures: none under plain SGD, where that mean equals the paper's `c_k - c + (w - w_k) / (steps lr)`. Summed as
        it goes, it also holds with momentum, clipping and other optimisers.

    Args:
        control: A client's next control: the mean gradient of its "steps", or the paper's costlier option,
            its "full_gradient" at the global model.
    """
    checks.choice("control", control, ("steps", "full_gradient"))
    base = fj.averaging(task, learning_rate, correction, weighting=weighting, **options)

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.local_init(message, client).with_scratch(
            correction=trees.subtract(message["control"], client.memory["control"]),
            gradient_sum=trees.zeros_like(trees.widen(message["params"])),
        )

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        local, gradient = base.solver.gradient(local, batch)
        local = local.with_scratch(gradient_sum=trees.add(local.scratch["gradient_sum"], gradient))
        return base.solver.descend(local, gradient)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        if control == "steps":
            corrected = trees.scale(local.scratch["gradient_sum"], trees.safe_divide(1, local.steps))
        else:
            _, corrected = base.solver.full_gradient(local_init(local.received, client), client)
        change = trees.cast_like(trees.subtract(corrected, local.received["control"]), local.params)
        reply, memory = base.reply(local, client)
        return reply.replace(auxiliary=change), {**memory, "control": trees.add(memory["control"], change)}

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        server_control = trees.add(state.server["control"], inbox.combined.auxiliary, inbox.share)
        return base.server_update(state, inbox).with_server(control=server_control)

    return base.extend(
        server_state={"control": fj.zero_params},
        client_state={"control": fj.zero_params},
        broadcast=("control",),
        uploads=(fj.Role.AUXILIARY,),
        local_init=local_init,
        step=step,
        reply=reply,
        server_update=server_update,
    ).build("scaffold")
