"""GLFC. Dong et al., Federated Class-Incremental Learning, arXiv 2203.11473."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.continual.glfc.active_classes import binary_cross_entropy, one_hot, with_active_classes
from fedjax_lib.algorithms.continual.glfc.exemplars import INFERENCE_ROWS, Exemplars, remember, replaying
from fedjax_lib.algorithms.continual.glfc.proxy_server import with_proxy
from fedjax_lib.core.step import views


def compensation(errors: jax.Array, is_old: jax.Array, mask: jax.Array) -> jax.Array:
    """Each example's error over the mean of its group's, the groups being the old classes and the rest."""

    def mean_of(group: jax.Array) -> jax.Array:
        return trees.safe_divide(jnp.sum(errors, where=group), group.sum())

    means = jnp.where(is_old, mean_of(mask & is_old), mean_of(mask & ~is_old))
    return jnp.where(means > 0, trees.safe_divide(errors, means), 1)


def against_forgetting(task: fj.Task, distillation: fj.Scalar, objective: fj.Objective) -> jax.Array:
    """The loss term that turns plain binary cross-entropy into the mixture of `L_gc` and `L_rd`."""
    forward = objective.forward
    batch = objective.batch
    local = objective.local
    active = local.model_state["active"]
    old_classes = local.memory["exemplars"].classes
    labels = one_hot(batch, active)
    old_model = local.scratch["old_model"]
    errors = jax.nn.sigmoid(-jnp.sum(labels * trees.held(forward.outputs), axis=-1))
    weights = jnp.where(old_classes.any(), compensation(errors, old_classes[fj.labels_of(batch)], batch["mask"]), 1)
    targets = jnp.where(old_model["active"], jax.nn.sigmoid(task.infer("predict", old_model, batch)), labels)
    share = jnp.where(old_model["active"].any(), distillation, 0)
    distilled = binary_cross_entropy(forward.outputs, targets, active)
    return ((1 - share) * weights - 1) * forward.losses + share * distilled


def mean_entropy(task: fj.Task, model: fj.PyTree, client: fj.Client) -> jax.Array:
    """Of the softmax of the model's outputs, over a client's examples, in nats."""

    def add_batch(total: jax.Array, batch: fj.Batch) -> jax.Array:
        logs = jax.nn.log_softmax(task.infer("predict", model, batch))
        return total - jnp.sum(jnp.exp(logs) * logs, where=batch["mask"][:, None])

    return client.visit(add_batch, jnp.zeros((), float), INFERENCE_ROWS) / client.size


@fj.tunable("learning_rate", distillation="linear:0:1")
def glfc(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    memory_size: int = 2000,
    entropy_jump: fj.Scalar = 1.2,
    boundaries: Sequence[int] | None = None,
    watchers: Literal["everyone", "cohort"] = "everyone",
    distillation: fj.Scalar = 0.5,
    proxy: bool = True,
    proxy_capacity: int = 60,
    prototype_steps: int = 50,
    prototype_noise: fj.Scalar = 0.1,
    rebuild_iterations: int = 250,
    weighting: fj.Weighting = "uniform",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Classes arrive in tasks. Clients notice that, replay exemplars, and distil from an old model that a proxy picks.

        detect:  a new task, when the mean entropy of w on a client's data rises by entropy_jump
        L_gc:    BCE, each example weighted by its error over the mean error of its group: old classes, or new
        L_rd:    BCE against the labels, with the old model's outputs for the classes that it knows
        local:   (L_gc + L_rd) / 2 on the data and the exemplars; L_gc alone until there is an old model
        proxy:   rebuilds samples of new classes from gradients, and keeps each task's best w on them

    Make the data with `datasets.arriving_classes`. Clients report which classes they hold, and other outputs are
    masked: the global model is `{"model": ..., "active": flags}`, for use with `algorithm.task`. The proxy sees
    likenesses of clients' examples: it is no privacy mechanism.

    Travels: the model and two old ones down; its change and the client's classes up, and to the proxy a gradient for
        each new class. Clients outside the cohort get the model too, if they are `watchers`.
    Clients keep: `memory_size` exemplars, their old classes and their last entropy.
    Server holds: the model, the best of this task and of the last, the proxy's rebuilt samples, and the round's replies
        one by one.
    Departures: the losses are those of the authors' code: means over the classes so far, which want larger steps than
        cross-entropy. Unlike in that code, a first visit detects nothing, herding never repeats an example, the best
        score restarts with each task, and a late detection keeps the old model.

    Args:
        memory_size: The exemplars that a client keeps, shared equally among its old classes.
        entropy_jump: The rise, in nats, that declares a new task. Tasks of few classes need less than the default.
        boundaries: The rounds, counted from 0, at which new tasks begin, in place of detecting them.
        watchers: Who gets the model and looks for a new task in each round: "everyone", as in the authors' code, or
            only the "cohort", which costs nothing for absent clients but lets them miss a change.
        distillation: The share of `L_rd` in the loss. At 1, without the proxy, this is federated iCaRL.
        proxy: Without it, the old model is the global model at the task's boundary.
        proxy_capacity: The most gradients of a round that the proxy rebuilds.
        prototype_steps: SGD steps, at a tenth of the learning rate, that perturb an example before it is encoded.
        prototype_noise: The noise on its features meanwhile, relative to its class's spread. The code has 0.
        rebuild_iterations: The proxy's L-BFGS iterations on each gradient. It keeps the last 20.
    """
    checks.count("memory_size", memory_size)
    checks.number("entropy_jump", entropy_jump, above=0)
    checks.choice("watchers", watchers, ("everyone", "cohort"))
    checks.number("distillation", distillation, at_least=0, at_most=1)
    checks.count("proxy_capacity", proxy_capacity)
    checks.count("prototype_steps", prototype_steps, at_least=0)
    checks.number("prototype_noise", prototype_noise, at_least=0)
    checks.count("rebuild_iterations", rebuild_iterations)
    for boundary in boundaries or ():
        checks.count("boundaries", boundary)
    task = with_active_classes(task)
    term = partial(against_forgetting, task, distillation)
    base = fj.averaging(task, learning_rate, term, weighting=weighting, **options)

    def no_exemplars(setup: fj.Setup) -> Exemplars:
        if watchers == "everyone" and setup.data.storage == "host":
            raise fj.UsageError('watchers="everyone" needs all the data on the devices. Use watchers="cohort".')
        return Exemplars.none(memory_size, len(setup.model_state["active"]))

    def watch(message: fj.Message, client: fj.Client) -> tuple[jax.Array, fj.Memory]:
        """Whether the client detects a new task, and its next memory."""
        model = task.join(fj.Model.of(message))
        memory = client.memory
        visited = memory["visited"]
        if boundaries is None:
            entropy = mean_entropy(task, model, client)
            changed = entropy - memory["entropy"] >= entropy_jump
        else:
            entropy = memory["entropy"]
            starts = jnp.array(boundaries, int)
            changed = jnp.any((visited < starts) & (starts <= client.round))
        detected = changed & (visited >= 0)
        before = client.replace(data=client.data.at(jnp.maximum(visited, 0)))
        chooser = jax.lax.stop_gradient(model)  # Herding is a discrete choice.
        exemplars = fj.when(detected, lambda old: remember(old, task, chooser, before), memory["exemplars"])
        return detected, {"exemplars": exemplars, "entropy": entropy, "visited": client.round}

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.local_init(message, client).with_scratch(old_model=message["previous"])

    def train(local: fj.Local, client: fj.Client) -> fj.Local:
        message = local.received
        detected, memory = watch(message, client)
        first = detected & _is_news(message["model_state"], message)
        old_model = trees.select(first, message["best"], message["previous"])
        local = local.replace(memory=memory).with_scratch(old_model=old_model, detected=detected)
        return replaying(memory["exemplars"], client).train(base.step, local)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        return reply.replace(statistics={"detections": local.scratch["detected"].astype(jnp.int32)}), memory

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        detections = inbox.combined.statistics["detections"]
        state = base.server_update(state, inbox)
        server = state.server
        is_new_task = (detections > 0) & _is_news(state.model_state, server)
        previous = trees.select(is_new_task, server["best"], server["previous"])
        announced = trees.select(is_new_task, state.model_state["active"], server["announced"])
        state = state.with_metrics(detections=detections)
        return state.with_server(previous=previous, announced=announced, best=base.global_model(state))

    def play(round: fj.Round, state: fj.State) -> fj.State:
        if watchers == "cohort":
            return round.train(_introduce_classes(round, state))
        everyone, bystanders = _everyone(round)
        state = _introduce_classes(round.with_cohort(everyone), state)
        aside = round.with_cohort(bystanders).extend(channel=fj.Channel("uniform"))
        trained = round.train(state)
        aside.ask(state, lambda message, client: (fj.Reply(), watch(message, client)[1]), base.send)
        return trained

    method = base.extend(
        server_state={
            **dict.fromkeys(("best", "previous"), lambda setup: task.join(setup.model)),
            "announced": lambda setup: setup.model_state["active"],
        },
        client_state={
            "exemplars": no_exemplars,
            "entropy": lambda _: jnp.zeros((), float),
            "visited": lambda setup: setup.round - 1,
        },
        broadcast=("best", "previous", "announced"),
        uploads=(fj.Role.STATISTICS,),
        metrics=("detections",),
        local_init=local_init,
        train=train,
        reply=reply,
        server_update=server_update,
        play=play,
    )
    if proxy:
        method = with_proxy(method, learning_rate, proxy_capacity, prototype_steps, prototype_noise, rebuild_iterations)
    return method.build("glfc")


def _is_news(model_state: fj.PyTree, server: dict[str, fj.PyTree]) -> jax.Array:
    """Whether classes have arrived since a task was last announced. If not, a detection is late or false."""
    return jnp.any(model_state["active"] != server["announced"])


def _everyone(round: fj.Round) -> tuple[fj.Cohort, fj.Cohort]:
    """All clients, and those of them that the cohort leaves out. A round in which nobody answers involves neither."""
    members = round.members
    clients = jnp.arange(round.cohort.data.num_clients, dtype=jnp.int32)
    present = jnp.broadcast_to(members.responds.any(), clients.shape)
    everyone = round.cohort.replace(clients=clients, present=present, faults=None, quorum=0)
    return everyone, everyone.only(~jnp.isin(clients, jnp.where(members.asked, members.clients, fj.NOBODY)))


def _introduce_classes(round: fj.Round, state: fj.State) -> fj.State:
    """Ask which classes the clients hold, and unmask their outputs."""
    active = state.model_state["active"]

    def held_classes(message: fj.Message, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        positions = jnp.minimum(jnp.arange(client.data.train.largest), client.size - 1)
        labels = fj.labels_of(views.prepared(client, views.stored(client, positions)))
        return fj.Reply(statistics=jnp.zeros(active.shape, jnp.int32).at[labels].max(1)), {}

    masks = [transform for transform in round.method.channel.uplink if transform.position is fj.Position.MASK]
    census = round.extend(channel=fj.Channel("uniform", uplink=masks)).ask(state, held_classes)
    return state.replace(model_state={**state.model_state, "active": active | (census.combined.statistics > 0)})
