"""FedGen. Zhu et al., Data-Free Knowledge Distillation for Heterogeneous Federated Learning, arXiv 2105.10056."""

from collections.abc import Sequence
from typing import Literal, Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, filters
from fedjax_lib.algorithms.distillation._common import (
    ADAM,
    classes_and_features,
    cross_entropy,
    divergence,
    memberships,
    shares_of,
)
from fedjax_lib.algorithms.distillation.fedgen.client_heads import Ensemble, ensemble_loss_of, head_of
from fedjax_lib.algorithms.distillation.fedgen.generator import Generator
from fedjax_lib.core.tasks.task import masked_mean

_LEAST_WEIGHT = 1e-4
_COUNTING_BATCH = 256


@fj.tunable("learning_rate", generated_weight="log:0.1:30")
def fedgen(
    task: fj.Task,
    learning_rate: fj.Rate = 0.01,
    *,
    head_only: bool = False,
    generated_weight: fj.Scalar = 10.0,
    matching_weight: fj.Scalar = 0.0,
    term_decay: fj.Scalar = 0.98,
    generated_steps: int | None = None,
    generated_batch_size: int = 32,
    ensemble: Ensemble = "logits",
    labels: Literal["prior", "uniform"] = "prior",
    noise: Literal["normal", "uniform"] = "normal",
    noise_size: int = 32,
    generator_hidden: Sequence[int] = (256,),
    generator_steps: int = 50,
    generator_rate: fj.Scalar = 3e-4,
    generator_rate_decay: fj.Scalar = 0.98,
    generator_weight_decay: fj.Scalar = 0.01,
    diversity_weight: fj.Scalar = 1.0,
    private_model_state: bool = False,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """The server learns to generate each class's features from the clients' heads, and clients train on them too.

    With the model a body `f` and a head `h`, `y'` drawn from the cohort's labels and `e` noise:

        local:   loss = CE(h(f(x)), y) + a_t CE(h(G(y', e)), y')
        server:  average the models;  then Adam on G, with the returned heads h_k fixed:
                 CE(mean_S h_k(G(y', e)), y') + diversity_weight exp(-mean_ij [mean|z_i - z_j| mean(e_i - e_j)^2])

    Travels: the model, the generator and the label prior down; the model's change and the label counts up.
    Clients keep: nothing; with `head_only`, the body.
    Server holds: the model, the generator with its optimiser's state, the prior, and the round's heads one by one.
    Departures: none known; the paper omits the constants, which come from the authors' code. That code departs from the
        paper as these settings do: `ensemble="by_label"`, `labels="uniform"`, `noise="uniform"`, `matching_weight=10`,
        `generated_steps=20`, `private_model_state=True`, and `generated_weight` times the ratio of the generated to the
        real batch size.

    Args:
        head_only: Only the head travels and is averaged. Each client keeps its body, so there is no global model.
        generated_weight: `a_0`. The term begins once the generator has been trained, after the first round.
        matching_weight: The first weight of a further term, `KL(h(G(y, e)) || h(f(x)))` on the real batch.
        term_decay: Multiplies those two weights after every round, down to 1e-4.
        generated_steps: Limits those two terms to a client's first so many steps of a round.
        generated_batch_size: Generated features a step, on clients and on the server.
        ensemble: The generator fits the heads' mean "logits", or "by_label" each head, weighted by its share of
            the label in the round's batches.
        labels: Generated labels follow the cohort's "prior", or are "uniform" over the classes that occur.
        noise: The distribution of `e`: standard "normal", or "uniform" from 0 to 1.
        noise_size: The length of `e`.
        generator_hidden: The generator's hidden layers.
        generator_steps: The generator's steps in a round.
        generator_rate: The step size of the generator's Adam.
        generator_rate_decay: Multiplies that step size after every round.
        generator_weight_decay: Adds this multiple of the generator's parameters to its gradient.
        diversity_weight: The weight of the loss that keeps generated features apart.
        private_model_state: Clients keep their BatchNorm statistics, so there is no global model.
    """
    for name, weight in {
        "generated_weight": generated_weight,
        "matching_weight": matching_weight,
        "generator_rate": generator_rate,
        "generator_weight_decay": generator_weight_decay,
        "diversity_weight": diversity_weight,
    }.items():
        checks.number(name, weight, at_least=0)
    checks.number("term_decay", term_decay, above=0, at_most=1)
    checks.number("generator_rate_decay", generator_rate_decay, above=0, at_most=1)
    checks.count("generated_steps", 1 if generated_steps is None else generated_steps)
    checks.count("generated_batch_size", generated_batch_size, at_least=2)  # For the generator's BatchNorm.
    checks.count("generator_steps", generator_steps)
    checks.count("noise_size", noise_size)
    for width in generator_hidden:
        checks.count("generator_hidden", width)
    checks.choice("ensemble", ensemble, ("logits", "by_label"))
    checks.choice("labels", labels, ("prior", "uniform"))
    checks.choice("noise", noise, ("normal", "uniform"))
    generator = Generator(
        generator_hidden, noise, noise_size, generated_batch_size, generator_steps, generator_weight_decay,
        diversity_weight,
    )  # fmt: skip
    term = generated_terms(task, generator, generated_weight, matching_weight, term_decay, generated_steps)
    base = fj.averaging(task, learning_rate, term, weighting=weighting, **options)
    task.require("predict", "features", "head")

    def start_generator(setup: fj.Setup) -> fj.PyTree:
        return generator.init(setup.key, *classes_and_features([task], setup.data.sample()))

    def no_prior(setup: fj.Setup) -> jax.Array:
        return jnp.zeros(classes_and_features([task], setup.data.sample())[0], float)

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.local_init(message, client).with_scratch(seen=jnp.zeros_like(message["prior"], jnp.int32))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        return base.step(local.with_scratch(seen=_count_labels(local.scratch["seen"], batch)), batch)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        seen = local.scratch["seen"]
        counts = seen if ensemble == "by_label" else client.visit(_count_labels, jnp.zeros_like(seen), _COUNTING_BATCH)
        return reply.replace(statistics=counts), memory

    def head_and_counts(reply: fj.Reply, client: fj.Client) -> fj.Reply:
        return fj.Reply(head_of(task, reply.delta, client.data.sample()), statistics=reply.statistics)

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        server = state.server
        counts = inbox.combined.statistics
        sample = inbox.cohort.data.sample()
        in_cohort = shares_of(counts if labels == "prior" else counts > 0)
        variables, moments, loss = generator.train(
            server["generator"],
            server["generator_moments"],
            ensemble_loss_of(task, ensemble, state, inbox),
            in_cohort,
            classes_and_features([task], sample)[1],
            generator_rate * generator_rate_decay ** state.round.astype(float),
            inbox.cohort.server_key(state.round),
        )
        prior = in_cohort if labels == "prior" else shares_of((counts > 0) | (server["prior"] > 0))
        state = base.server_update(state, inbox).with_metrics(generator_loss=loss)
        return state.with_server(generator=variables, generator_moments=moments, prior=prior)

    method = base.extend(
        server_state={
            "generator": start_generator,
            "generator_moments": lambda setup: ADAM.init(start_generator(setup)["params"]),
            "prior": no_prior,
        },
        broadcast=("generator", "prior"),
        uploads=(fj.Role.STATISTICS,),
        metrics=("generator_loss",),
        channel=base.channel.keeping(head_and_counts),
        local_init=local_init,
        step=step,
        reply=reply,
        server_update=server_update,
    )
    if head_only or private_model_state:
        method = fj.keeping_private(method, filters.untrained | filters.body if head_only else filters.untrained)
    return method.build("fedgen")


def generated_terms(
    task: fj.Task,
    generator: Generator,
    weight: fj.Scalar,
    matching_weight: fj.Scalar,
    decay: fj.Scalar,
    steps: int | None,
) -> fj.LossTerm:
    """The clients' loss on generated features, which moves only the head, and the optional matching term."""

    def term(objective: fj.Objective) -> jax.Array:
        local = objective.local
        batch = objective.batch
        forward = objective.forward
        variables = local.received["generator"]
        prior = local.received["prior"]

        def logits_for(params: fj.PyTree, labels: jax.Array, purpose: fj.Purpose) -> jax.Array:
            key = fj.derive(objective.key, purpose)
            shape = forward.features.shape[1:]
            features = generator.features(variables, labels, key, len(prior), shape)
            model = task.join(fj.Model(params, local.model_state))
            return fj.as_logits(task.from_features(model, features, batch))

        def now(first: fj.Scalar) -> jax.Array:
            return jnp.maximum(first * decay ** local.round.astype(float), jnp.minimum(first, _LEAST_WEIGHT))

        drawn = generator.draw_labels(fj.derive(objective.key, fj.Purpose.SAMPLING), prior)
        loss = now(weight) * cross_entropy(logits_for(objective.params, drawn, fj.Purpose.STEPS), drawn).mean()
        if not checks.is_exactly(matching_weight, 0):
            # `local.params` are constants to this step, and unlike `stop_gradient` they keep hypergradients whole.
            target = jax.nn.softmax(logits_for(local.params, fj.labels_of(batch), fj.Purpose.LOSS_TERMS))
            loss += now(matching_weight) * masked_mean(divergence(target, fj.as_logits(forward.outputs)), batch)
        return jnp.where(prior.any() & (steps is None or local.steps < steps), loss, 0)

    return term


def _count_labels(counts: jax.Array, batch: fj.Batch) -> jax.Array:
    return counts + memberships(batch, len(counts)).sum(axis=0, dtype=counts.dtype)
