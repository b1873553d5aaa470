"""G-DRFA, in our reading. Zhang et al., Unified Group Fairness on Federated Learning, arXiv 2111.04986."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.fairness._common.cells import weighing_cells
from fedjax_lib.algorithms.fairness._common.losses import loss_sums, tilted
from fedjax_lib.algorithms.fairness._common.minimax import Iterate, project, with_running_mean
from fedjax_lib.algorithms.fairness._common.weighting import one_by_one, steered, to_population, weighing_clients
from fedjax_lib.algorithms.fairness.gdrfa.mixture import GroupMixture, check_axes, first_mixture


@fj.tunable("learning_rate")
def gdrfa(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    groups: Sequence[str] = ("label",),
    gamma: fj.Scalar = 0.01,
    floor: fj.Scalar = 0.001,
    ascent: Literal["projected", "mirror"] = "projected",
    publish: Iterate = "mean",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Minimises the loss of the worst mixture of groups, which may cut across clients.

        draw clients with chances  pi_k = sum_g lam_g n_kg / n_g,  and weigh examples by  lam_g n_k / (n_g pi_k)
        w <- mean_S w_k;   w' = mean_S (the model after one random step of the round)
        lam <- project(lam + steps gamma F(w')),   with each group's loss estimated from a second, uniform cohort

    A cohort of everyone is weighted by `pi` instead of drawn. Give all clients the same `steps`, such as 10. The server
    learns each client's counts and losses by group, which are sensitive too. `lam` is `state.server["mixture"].lam`.

    Travels: the model and the groups' weights down, and two changes up; then a second model down, and losses by group
        up.
    Clients keep: nothing.
    Server holds: the model, its running mean, the groups' weights, and each client's counts by group.
    Departures: this is our reading: DRFA (arXiv 2102.12660) with groups in place of clients, and not the authors'
        algorithm.

    Args:
        groups: What a group's examples have in common: any of "client", "sensitive" and "label".
        gamma: The step size of `lam`, for each local step.
        floor: The share of the uniform mixture that is mixed into `lam` each round, so that no group dies.
        ascent: The step of `lam` is "projected", or the "mirror" step, which multiplies it by an exponential.
        publish: The global model is the running "mean" of the iterates, which oscillate, or the "last" of them.
    """
    axes = check_axes(groups)
    checks.number("gamma", gamma, at_least=0)
    checks.number("floor", floor, at_least=0, at_most=1)
    checks.choice("ascent", ascent, ("projected", "mirror"))
    base = with_running_mean(fj.averaging(task, learning_rate, weighting="uniform", **options), publish)
    base = steered(_with_snapshot(weighing_cells(base, lambda local: local.received["example_weights"])))

    def send(state: fj.State, client: fj.Client) -> fj.Message:
        return {**base.send(state, client), "example_weights": state.server["mixture"].example_weights(client.id)}

    def climb(mixture: GroupMixture, step: jax.Array) -> GroupMixture:
        alive = mixture.sizes > 0
        lam = project(mixture.lam + step, alive) if ascent == "projected" else tilted(mixture.lam, step)[0]
        return mixture.replace(lam=(1 - floor) * lam + floor * alive / alive.sum())

    def play(round: fj.Round, state: fj.State) -> fj.State:
        mixture = state.server["mixture"]
        moment_key, poll_key = jax.random.split(round.key)
        is_everyone = round.cohort.size == round.cohort.data.participants
        training = weighing_clients(round, mixture.chances) if is_everyone else round
        inbox = training.exchange(state.with_server(moment=jax.random.uniform(moment_key)))
        updated = round.update(state, inbox)

        def answer(snapshot: fj.Model, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
            return fj.Reply(statistics=loss_sums(task, task.join(snapshot), client, mixture.grid)), {}

        snapshot = fj.Model(trees.add(state.params, inbox.combined.auxiliary), updated.model_state)
        polling = one_by_one(round).with_cohort(_uniform_cohort(inbox, poll_key))
        poll = polling.ask(state, answer, lambda *_: snapshot, required=False)  # Training stands without it.
        losses = to_population(poll) * mixture.group_means(poll.repliers, poll.rows.statistics)
        steps = trees.safe_divide(inbox.counts["steps"], inbox.counts["replies"] + inbox.counts["rejected"])
        return updated.with_server(mixture=climb(mixture, steps * gamma * losses))

    return base.extend(
        server_state={"mixture": partial(first_mixture, task, axes)},
        sampler=fj.Sampler("gdrfa's mixture", _draw, repeats=True),
        send=send,
        play=play,
    ).build("gdrfa")


def _with_snapshot(method: fj.Method) -> fj.Method:
    """Clients also upload their change up to the step at the server's "moment", a share of the round."""

    def train(local: fj.Local, client: fj.Client) -> fj.Local:
        def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
            due = local.steps == chosen
            local = method.step(local, batch)
            return local.with_scratch(snapshot=trees.select(due, local.params, local.scratch["snapshot"]))

        chosen = jnp.minimum((local.received["moment"] * client.steps).astype(jnp.int32), client.steps - 1)
        return client.train(step, local.with_scratch(snapshot=local.params))

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = method.reply(local, client)
        return reply.replace(auxiliary=trees.subtract(local.scratch["snapshot"], local.received["params"])), memory

    return method.extend(
        server_state={"moment": lambda _: 0.0},
        broadcast=("moment",),
        uploads=(fj.Role.AUXILIARY,),
        train=train,
        reply=reply,
    )


def _draw(sampling: fj.Sampling) -> jax.Array:
    if sampling.size == sampling.data.participants:
        return jnp.arange(sampling.size)
    chances = jax.lax.stop_gradient(sampling.state.server["mixture"].chances)
    return jax.random.choice(sampling.key, len(chances), (sampling.size,), p=chances)


def _uniform_cohort(trained: fj.Inbox, key: fj.Key) -> fj.Cohort:
    """As many clients as trained, drawn without replacement. Nobody is asked if there is no snapshot."""
    cohort = trained.cohort
    clients = cohort.data.participants
    places = jnp.arange(min(cohort.size, clients))
    present = jnp.broadcast_to(trained.accepted, places.shape)
    return cohort.replace(clients=fj.permute(key, places, clients), present=present, repeats=False)
