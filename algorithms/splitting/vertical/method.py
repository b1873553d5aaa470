"""Vertical FL. Liu et al., Vertical Federated Learning: Concepts, Advances and Challenges, arXiv 2211.12814.

FedBCD is of Liu et al., A Communication-Efficient Collaborative Learning Framework for Distributed Features,
arXiv 1912.11187.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, Unpack, get_args

import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, samplers, trees
from fedjax_lib.algorithms.baselines.centralized import centralized
from fedjax_lib.algorithms.splitting.vertical import measures
from fedjax_lib.algorithms.splitting.vertical.exchange import PartyExchange
from fedjax_lib.algorithms.splitting.vertical.leakage import Defence
from fedjax_lib.algorithms.splitting.vertical.network import JointNetwork, Top, passive
from fedjax_lib.algorithms.splitting.vertical.secure_sum import SecureSum
from fedjax_lib.core.step.solver import PartOptions
from fedjax_lib.core.tasks.task import require_task
from fedjax_lib.secure.protocol import library

Summing = Literal["off", "compiled", "on_host"]


@fj.tunable("learning_rate")
def vertical(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    top: Top = "trainable",
    cut_width: int = 16,
    top_hidden: Sequence[int] = (32,),
    local_steps: int = 1,
    mu: fj.Scalar = 0.0,
    defence: Defence = "none",
    noise: fj.Scalar = 1.0,
    secure_sum: Summing = "off",
    secure_clip: fj.Scalar | None = None,
    measure_labels: bool = False,
    measure_features: bool = False,
    known_rows: int = 200,
    **options: Unpack[PartOptions],
) -> fj.Algorithm:
    """Parties hold different columns of the same rows, and only the active one has labels. They train one network.

    Party `k` runs its own copy of the task's model on its columns, which gives `H_k`. For each batch:

        sum:        outputs = sum_k H_k,                   H_k = the model's outputs
        trainable:  outputs = MLP(relu(concat_k H_k)),     H_k = a dense layer on the model's features
        active:     sends G_k = dL / dH_k, and descends on L
        passive:    descends along G_k dH_k / dw_k

    That is a step of centralised training on `algorithm.task`. A round is the cohort's epochs or steps over all rows.
    `datasets.from_parties` and `datasets.by_columns` give out the columns. Otherwise images and arrays are halved.

    Travels: for each batch, `H_k` up from each passive party and `G_k` down. No weights.
    Clients keep: each party its own network and optimiser, under "party_0" and so on in `state.params`.
    Server holds: there is none. The active party, the first, has the labels and the top.
    Departures: the measure of feature inference is ours. FedBCD is the parallel form.

    Args:
        top: Whether the active party takes the "sum" of the parties' outputs (aggVFL), or has a "trainable" network
            on them (splitVFL).
        cut_width: The numbers that a party gives a trainable top for each row.
        top_hidden: The widths of that top's hidden layers.
        local_steps: FedBCD's Q: the steps that every party takes on a batch, with what it received held fixed.
        mu: Pulls those steps towards the weights at the exchange.
        defence: What the active party does to `G_k` to hide the labels: "isotropic" adds noise to each row, and
            "max_norm" scales it at random (arXiv 2102.08504).
        noise: The expected squared norm of the isotropic noise, over that of the batch's largest row.
        secure_sum: Shows the active party only the sum of the passive parties' outputs, by pairwise masks. "on_host"
            runs that protocol for every batch. "compiled" has its sum and its traffic, and leaves out the masks.
        secure_clip: Cuts what enters the secure sum at this size, and counts it in the metric out_of_range. By default
            nothing is cut.
        measure_labels: Adds the metrics label_leak_norm and label_leak_direction, the AUC with which `G_k` tells
            class 1 from the rest, and under a sum label_leak_direct, the share of labels that it gives away.
        measure_features: Reports feature_leak, the share of the passive inputs' variance that the active party can
            explain, and feature_leak_baseline, that share without their messages.
        known_rows: The rows of which it knows the passive inputs, to learn that from.
    """
    _check_task(task, options)
    for name, value, kind in (("top", top, Top), ("defence", defence, Defence), ("secure_sum", secure_sum, Summing)):
        checks.choice(name, value, get_args(kind))
    checks.count("cut_width", cut_width)
    checks.count("local_steps", local_steps)
    for width in top_hidden:
        checks.count("top_hidden", width)
    checks.count("known_rows", known_rows, at_least=2)
    checks.number("mu", mu, at_least=0)
    checks.number("noise", noise, at_least=0)
    if secure_clip is not None:
        checks.number("secure_clip", secure_clip, above=0)
    _refuse_unused('top="trainable"', top == "trainable", cut_width=cut_width, top_hidden=tuple(top_hidden))
    _refuse_unused('defence="isotropic"', defence == "isotropic", noise=noise)
    _refuse_unused("measure_features=true", measure_features, known_rows=known_rows)
    if secure_sum == "on_host":
        library("cryptography")

    secure = None if secure_sum == "off" else SecureSum(secure_clip, on_host=secure_sum == "on_host")
    network = JointNetwork(task, top, cut_width, tuple(top_hidden), sums_passive=top == "sum" or secure is not None)
    direct = [measures.DIRECT] if top == "sum" else []
    leaks = [*direct, measures.NORM, measures.DIRECTION] if measure_labels else []
    joint = network.as_task()

    def check(checked: fj.Task, data: fj.FederatedData) -> None:
        network.check(checked, data)
        others = len(data.parties) - 1 if data.parties else 1
        if secure is not None:
            secure.check(others)
        if not others and (measure_labels or measure_features or defence != "none"):
            raise fj.UsageError("The active party is alone, so nothing leaks. Leave out the measures and the defence.")
        if measure_labels and data.about.classes is None and trees.is_float(data.example["y"]):
            raise fj.UsageError("measure_labels needs classes, and these targets are amounts. Leave it out.")
        rows = data.train.offsets[data.participants]
        if measure_features and not checks.is_traced(rows) and known_rows + 2 > rows:
            raise fj.UsageError(f"known_rows must leave two of the {rows} training rows to score; got {known_rows}.")

    base = centralized(dataclasses.replace(joint, check=check), learning_rate, **options).method
    exchange = PartyExchange(network, base.solver, local_steps, mu, defence, noise, secure)

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        gradients = 1 if network.sums_passive else len(passive(message["params"]))
        nothing = measures.no_label_leaks(leaks, gradients)
        return base.local_init(message, client).with_scratch(leaks=nothing, clipped=jnp.zeros(()))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        local, transcript = exchange.step(local, batch)
        if leaks:
            local = local.with_scratch(leaks=measures.add_label_leaks(local.scratch["leaks"], transcript.sent, batch))
        return local.with_scratch(clipped=local.scratch["clipped"] + transcript.clipped)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        figures = measures.worst_label_leaks(local.scratch["leaks"])
        if secure is not None:
            figures["out_of_range"] = local.scratch["clipped"]
        return reply.with_metrics(**figures), memory

    def play(round: fj.Round, state: fj.State) -> fj.State:
        if round.cohort.faults is not None:
            raise fj.UsageError("vertical needs every party for every batch. Leave out dropouts and stragglers.")
        trained = base.play(round, state)
        exchange.count_traffic(round, state)
        return trained

    return base.extend(
        metrics=leaks if secure is None else [*leaks, "out_of_range"],
        local_init=local_init,
        step=step,
        reply=reply,
        play=play,
        sampler=samplers.everyone(),
        report=measures.feature_inference(network, known_rows) if measure_features else None,
    ).build("vertical")


def _check_task(task: fj.Task, options: PartOptions) -> None:
    require_task(task)
    task.require("predict", "features", "head", "criterion")
    task.refuse_frozen_part("vertical", "each party makes a model of its own, for its own columns")
    if task.weighs_classes:
        raise fj.UsageError("vertical scores the parties' joint outputs itself, and takes no class weights.")
    if task.augment is not None:
        raise fj.UsageError("augment must be left out: it would move pixels from one party to another.")
    if others := sorted(options.keys() - PartOptions.__annotations__.keys()):
        raise fj.UsageError(f"{others[0]} must be left out: there is no server, and no party sees another's weights.")


def _refuse_unused(setting: str, is_set: bool, **dependants: object) -> None:
    for name, value in dependants.items():
        if not is_set and not checks.is_traced(value) and value != (vertical.__kwdefaults__ or {})[name]:
            raise fj.UsageError(f"{name} has no effect without {setting}. Set that, or leave it out.")
