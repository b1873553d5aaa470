"""FEDL. Dinh et al., Federated Learning over Wireless Networks, arXiv 1910.13067."""

from typing import Literal, Unpack

import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.core.step.epochs import train_until

_PAPER_RATE = fj.DefaultRate(0.003)


@fj.tunable("learning_rate", "eta")
def fedl(
    task: fj.Task,
    learning_rate: fj.Rate = _PAPER_RATE,
    *,
    eta: fj.Scalar = 0.2,
    theta: fj.Scalar = 0.0,
    first_round: Literal["gradients", "fedavg"] = "gradients",
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Clients minimise a surrogate that starts along an estimate of the global gradient.

        surrogate:  J(v) = F_k(v) + <eta G - grad F_k(w), v>
        stop when:  ||grad J(v)|| <= theta ||grad J(w)||,   or when the cohort's epochs or steps are used up
        server:     w <- sum_k p_k w_k;   G <- sum_k p_k grad F_k(w_k)

    The test takes a full gradient after each epoch. The metrics `local_steps` and `gradient_ratio` say where clients
    stopped. Weight decay is part of `F_k`. `Algorithm.local_init` has no data for `grad F_k(w)`, so a loop of your
    own sets `local.scratch["correction"]` to `eta G - grad F_k(w)`. See `convergence_rate` for the paper's bound.

    Travels: the model and the gradient's estimate `G` down; the model's change and a gradient up.
    Clients keep: nothing.
    Server holds: the model, and `G`, of its size.
    Departures: the paper gives no first `G`, so an extra exchange measures it. By default `theta=0` takes every step,
        as the authors' code does.

    Args:
        eta: The weight of the global gradient, which acts as the server's step size.
        theta: The local accuracy. At 0 every step is taken, as in the authors' code, and at 1 none.
        first_round: The paper gives no first `G`. An extra exchange of "gradients" measures it, or else the
            first round is "fedavg", as in the authors' code.
    """
    checks.number("eta", eta, above=0)
    checks.number("theta", theta, at_least=0)
    checks.choice("first_round", first_round, ("gradients", "fedavg"))
    base = fj.averaging(task, learning_rate, weighting=weighting, **options)

    def full_gradient(local: fj.Local, client: fj.Client) -> fj.PyTree:
        gradient = trees.add(base.solver.full_gradient(local, client)[1], local.params, options.get("weight_decay", 0))
        return trees.cast_like(gradient, local.params)

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.local_init(message, client).with_scratch(correction=trees.zeros_like(message["params"]))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        local, gradient = base.solver.gradient(local, batch)
        return base.solver.descend(local, trees.add(gradient, local.scratch["correction"]))

    def train(local: fj.Local, client: fj.Client) -> fj.Local:
        target = trees.scale(local.received["gradient"], eta)
        gradient = full_gradient(local, client)
        has_target = local.received.get("measured", True)
        correction = trees.scale(trees.subtract(target, gradient), has_target)
        local = local.with_scratch(correction=correction, gradient=gradient, ratio=jnp.ones(()))

        def measure(local: fj.Local) -> fj.Local:
            gradient = full_gradient(local, client)
            residual = trees.add(gradient, correction)
            ratio = trees.safe_sqrt(trees.safe_divide(trees.dot(residual, residual), trees.dot(target, target)))
            return local.with_scratch(gradient=gradient, ratio=jnp.where(has_target, ratio, 1).astype(float))

        if checks.is_exactly(theta, 0):  # The same batches, without the tests.
            return measure(train_until(client, step, local, lambda now: now, lambda _: jnp.zeros((), bool)))
        return train_until(client, step, local, measure, lambda now: has_target & (now.scratch["ratio"] <= theta))

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        reply = reply.with_metrics(local_steps=local.steps, gradient_ratio=local.scratch["ratio"])
        return reply.replace(auxiliary=local.scratch["gradient"]), memory

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        return base.server_update(state, inbox).with_server(gradient=inbox.combined.auxiliary, measured=True)

    def measure_gradient(round: fj.Round, state: fj.State) -> fj.State:
        def send(state: fj.State, client: fj.Client) -> fj.Message:
            return {name: part for name, part in round.method.send(state, client).items() if name != "gradient"}

        def answer(message: fj.Message, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
            return fj.Reply(auxiliary=full_gradient(local_init(message, client), client)), {}

        inbox = round.ask(state, answer, send, required=False)
        gradient = trees.select(inbox.accepted, inbox.combined.auxiliary, state.server["gradient"])
        return state.with_server(gradient=gradient)

    def play(round: fj.Round, state: fj.State) -> fj.State:
        return round.train(round.when(~state.server["measured"], measure_gradient, state))

    return base.extend(
        server_state={"gradient": fj.zero_params, "measured": lambda _: False},
        broadcast=("gradient", "measured") if first_round == "fedavg" else ("gradient",),
        uploads=(fj.Role.AUXILIARY,),
        metrics=("local_steps", "gradient_ratio"),
        local_init=local_init,
        step=step,
        train=train,
        reply=reply,
        server_update=server_update,
        play=play if first_round == "gradients" else base.play,
    ).build("fedl")


def convergence_rate(theta: fj.Scalar, eta: fj.Scalar, rho: fj.Scalar) -> fj.Scalar:
    """The paper's equation 11: each round shrinks `F(w) - F*` by at least this share, if it is between 0 and 1.

    It assumes smooth, strongly convex losses of condition number `rho`, full batches, and that everyone takes part.
    """
    checks.number("theta", theta, at_least=0)
    checks.number("eta", eta, above=0)
    checks.number("rho", rho, at_least=1)
    gain = 2 * (1 - theta) ** 2 - (1 + theta) * rho**2 * (theta * (3 * eta + 2) + eta)
    return eta * gain / (2 * rho * (((1 + theta) * eta * rho) ** 2 + 1))
