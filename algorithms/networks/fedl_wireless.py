"""FEDL with its resource allocation. Dinh et al., Federated Learning over Wireless Networks, arXiv 1910.13067."""

import dataclasses
from typing import Literal, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.optimisation.fedl import convergence_rate, fedl
from fedjax_lib.networks.allocation import Computing, Uploading, allocate, time_shared
from fedjax_lib.networks.meter import Cost, metered, planned_load

_PAPER_RATE = fj.DefaultRate(0.003)
_LEAST_THETA = 1e-5
_THETAS = 2000


class Learning(NamedTuple):
    """FEDL's settings, the local rounds that reach `theta`, and the `convergence_rate` that they promise."""

    theta: jax.Array
    eta: jax.Array
    local_rounds: jax.Array
    rate: jax.Array


@fj.tunable("learning_rate")
def fedl_wireless(
    task: fj.Task,
    learning_rate: fj.Rate = _PAPER_RATE,
    *,
    kappa: fj.Scalar = 1.0,
    rho: fj.Scalar = 1.0,
    c: fj.Scalar = 0.5,
    gamma: fj.Scalar = 0.5,
    max_local_rounds: int = 30,
    bandwidth: fj.Scalar = 1e6,
    seed: int = 0,
    first_round: Literal["gradients", "fedavg"] = "gradients",
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """FEDL in a wireless cell, where a price of time decides frequencies, powers, and how long clients train.

        minimise  (E_co + kappa T_co + K_l (E_cp + kappa T_cp)) / Theta(theta, eta),   K_l = ln(c rho / theta) / gamma

    A local round, which costs `T_cp` and `E_cp`, is the cohort's epochs or steps. Clients play `K_l` of them, rounded
    up. The metrics `theta`, `eta` and `local_rounds` give the choice, and `seconds` and `joules` its cost on
    `networks.time_shared`. The clients' `gradient_ratio` shows whether they reached `theta`.

    Travels: the model and the estimate of the global gradient down; the change and the client's gradient up.
    Clients keep: nothing.
    Server holds: the model and that estimate.
    Departures: the problems are solved for each round's cohort, where the paper solves them once for all devices.
        The third takes `eta` in closed form and `theta` from a grid, and plans for uncompressed uploads. As in the
        authors' code, `K_l` has `1 / gamma`, and the two full gradients of a round cost nothing.

    Args:
        kappa: The price of time, in joules a second.
        rho: The condition number that the losses are taken to have.
        c: The constant of the local solver, whose error after `k` local rounds is taken to be `c exp(-gamma k)`.
        gamma: Its rate.
        max_local_rounds: The most local rounds that are played, whatever `K_l` is.
        bandwidth: The hertz of the channel.
        seed: Decides the devices' processors and channels.
        first_round: An extra exchange of "gradients" measures the first global gradient, or else the first round
            is "fedavg".
    """
    network = time_shared(kappa, bandwidth=bandwidth, seed=seed)
    _require_feasible(rho, c, gamma)
    checks.count("max_local_rounds", max_local_rounds)

    def planning(base: fj.Method) -> fj.Method:
        def play(round: fj.Round, state: fj.State) -> fj.State:
            load = planned_load(round.cohort, state.round)
            load = load.replace(bytes_up=load.responds * 2.0 * trees.size_in_bytes(state.params))
            chosen = local_accuracy(*allocate(load, kappa, bandwidth, seed), kappa, rho, c=c, gamma=gamma)
            rounds = jnp.clip(jnp.ceil(chosen.local_rounds), 1, max_local_rounds).astype(jnp.int32)
            round.record(theta=chosen.theta, eta=chosen.eta, local_rounds=rounds)
            return base.play(_following(round, chosen.eta, rounds, max_local_rounds), state)

        return base.extend(play=play, metrics=("theta", "eta", "local_rounds"))

    learner = fedl(task, learning_rate, eta=1.0, first_round=first_round, weighting=weighting, **options)
    return metered(dataclasses.replace(learner, name="fedl_wireless").varied(planning), network)


def local_accuracy(
    computing: Computing,
    uploading: Uploading,
    kappa: fj.Scalar,
    rho: fj.Scalar = 1.0,
    *,
    c: fj.Scalar = 0.5,
    gamma: fj.Scalar = 0.5,
) -> Learning:
    """The third problem: the `theta` and `eta` at which training costs least, given the other two's answers.

    `computing` is that of one local round. The other arguments are those of `fedl_wireless`. If traced ones leave
    no feasible `theta`, the rate and `eta` are 0.
    """
    checks.number("kappa", kappa, above=0)
    _require_feasible(rho, c, gamma)
    return _cheapest(*(each.joules + kappa * each.seconds for each in (computing, uploading)), rho, c, gamma)


def training_cost(computing: Computing, uploading: Uploading, learning: Learning, reduction: fj.Scalar = np.e) -> Cost:
    """What the bound says that it costs to divide `F(w) - F*` by `reduction`. Over `kappa`, this is the trade-off."""
    checks.number("reduction", reduction, at_least=1)
    rounds = jnp.log(reduction) / learning.rate
    return Cost(
        rounds * (uploading.seconds + learning.local_rounds * computing.seconds),
        rounds * (uploading.joules + learning.local_rounds * computing.joules),
    )


@jax.jit
def _cheapest(
    local_price: fj.Scalar, upload_price: fj.Scalar, rho: fj.Scalar, c: fj.Scalar, gamma: fj.Scalar
) -> Learning:
    theta = jnp.asarray(np.geomspace(_LEAST_THETA, 1, _THETAS, endpoint=False), float)
    # In `eta` the rate is `eta (a - b eta) / (1 + q eta^2)`, up to a factor.
    a = jnp.maximum(_margin(theta, rho), 0)
    b = (1 + theta) * (1 + 3 * theta) * rho**2
    q = ((1 + theta) * rho) ** 2
    eta = jnp.minimum(a / (b + jnp.sqrt(b**2 + a**2 * q)), 1 / (np.sqrt(8) * rho))
    options = Learning(theta, eta, jnp.log(c * rho / theta) / gamma, jnp.asarray(convergence_rate(theta, eta, rho)))
    prices = trees.safe_divide(upload_price + options.local_rounds * local_price, options.rate)
    feasible = (a > 0) & (options.local_rounds > 0)
    return trees.take(options, jnp.where(feasible.any(), jnp.where(feasible, prices, jnp.inf).argmin(), _THETAS - 1))


def _margin(theta: fj.Scalar, rho: fj.Scalar) -> fj.Scalar:
    return 2 * (1 - theta) ** 2 - 2 * theta * (1 + theta) * rho**2


def _require_feasible(rho: fj.Scalar, c: fj.Scalar, gamma: fj.Scalar) -> None:
    checks.number("rho", rho, at_least=1)
    checks.number("c", c, above=0)
    checks.number("gamma", gamma, above=0)
    if not checks.is_traced((rho, c)) and (_margin(_LEAST_THETA, rho) <= 0 or c * rho <= _LEAST_THETA):
        raise fj.UsageError(
            f"rho={rho} and c={c} leave no theta from {_LEAST_THETA} up that converges. Lower rho or raise c."
        )


def _following(round: fj.Round, eta: jax.Array, rounds: jax.Array, most_rounds: int) -> fj.Round:
    """The round of FEDL at an `eta` of 1, made to follow this round's choice."""

    def train(local: fj.Local, client: fj.Client) -> fj.Local:
        received = {**local.received, "gradient": trees.scale(local.received["gradient"], eta)}
        work = client.work
        if work.steps:
            longest = dataclasses.replace(work, steps=most_rounds * work.steps)
        else:
            longest = dataclasses.replace(work, epochs=most_rounds * (work.epochs or 1))
        client = client.replace(work=longest, steps=rounds * client.steps)
        return round.method.fit(local.replace(received=received), client)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = round.method.reply(local, client)
        return reply.replace(steps=rounds * client.steps), memory

    return round.extend(train=train, reply=reply)
