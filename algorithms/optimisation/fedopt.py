"""FedOpt: FedAvg's clients, and a server that runs an optimiser on their mean change `D`.

Reddi et al., Adaptive Federated Optimization, arXiv 2003.00295. FedAvgM is from Hsu et al., arXiv 1909.06335.
"""

from collections.abc import Callable
from typing import NamedTuple, Unpack

import jax
import jax.numpy as jnp
import optax

import fedjax_lib as fj
from fedjax_lib import checks, trees

SecondMoment = Callable[[jax.Array, jax.Array], jax.Array]
"""From `V` and `D^2` to the next `V`."""


class Moments(NamedTuple):
    rounds: jax.Array
    first: fj.PyTree
    second: fj.PyTree


def adaptive(
    second_moment: SecondMoment,
    beta1: fj.Scalar,
    epsilon: fj.Scalar,
    initial_second_moment: fj.Scalar | None,
    debias_beta2: fj.Scalar | None = None,
) -> Callable[[fj.Scalar], optax.GradientTransformation]:
    """The paper's server optimiser. Unlike optax's, it starts `V` at `epsilon^2` and need not correct bias."""
    checks.number("beta1", beta1, at_least=0, below=1)
    checks.number("epsilon", epsilon, above=0)
    start = epsilon**2 if initial_second_moment is None else initial_second_moment
    checks.number("initial_second_moment", start, at_least=0)

    def init(params: fj.PyTree) -> Moments:
        zeros = trees.zeros_like(trees.widen(params))
        return Moments(jnp.zeros((), jnp.int32), zeros, jax.tree.map(lambda zero: zero + start, zeros))

    def update(gradient: fj.PyTree, state: Moments, params: fj.PyTree = None) -> tuple[fj.PyTree, Moments]:
        first = optax.tree.update_moment(gradient, state.first, beta1, order=1)
        second = jax.tree.map(lambda v, g: second_moment(v, g**2), state.second, trees.widen(gradient))
        state = Moments(state.rounds + 1, first, second)
        if debias_beta2 is not None:
            first = optax.tree.bias_correction(first, beta1, state.rounds)
            second = optax.tree.bias_correction(second, debias_beta2, state.rounds)
        return jax.tree.map(lambda m, v: m / (trees.safe_sqrt(v) + epsilon), first, second), state

    return lambda rate: optax.chain(optax.GradientTransformation(init, update), optax.scale(-rate))


@fj.tunable("learning_rate", beta1="linear:0.2:0.99")
def fedavgm(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    server_learning_rate: fj.Rate = 1.0,
    beta1: fj.Scalar = 0.9,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.ClientOptions],
) -> fj.Algorithm:
    """FedAvg with momentum on the server.

        M <- beta1 M + D;   w <- w + server_lr M

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model, and a momentum of its size.
    Departures: none.

    Args:
        beta1: The server's momentum.
    """
    checks.number("beta1", beta1, at_least=0, below=1)

    def server(rate: fj.Scalar) -> optax.GradientTransformation:
        return optax.sgd(rate, momentum=beta1)

    return _fedopt("fedavgm", task, learning_rate, server, server_learning_rate, weighting, options)


@fj.tunable("learning_rate", "server_learning_rate")
def fedadagrad(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    server_learning_rate: fj.Rate = 0.1,
    beta1: fj.Scalar = 0.0,
    epsilon: fj.Scalar = 1e-3,
    initial_second_moment: fj.Scalar | None = None,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.ClientOptions],
) -> fj.Algorithm:
    """FedAvg with Adagrad on the server.

        M <- beta1 M + (1 - beta1) D;   V <- V + D^2;   w <- w + server_lr M / (sqrt(V) + epsilon)

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model, and two moments of its size.
    Departures: none.

    Args:
        beta1: The decay of the first moment.
        epsilon: Added to the root of the second moment. Smaller is more adaptive.
        initial_second_moment: Where the second moment starts; by default at epsilon squared.
    """
    server = adaptive(jnp.add, beta1, epsilon, initial_second_moment)
    return _fedopt("fedadagrad", task, learning_rate, server, server_learning_rate, weighting, options)


@fj.tunable("learning_rate", "server_learning_rate")
def fedadam(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    server_learning_rate: fj.Rate = 0.01,
    beta1: fj.Scalar = 0.9,
    beta2: fj.Scalar = 0.99,
    epsilon: fj.Scalar = 1e-3,
    initial_second_moment: fj.Scalar | None = None,
    bias_correction: bool = False,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.ClientOptions],
) -> fj.Algorithm:
    """FedAvg with Adam on the server.

    As `fedadagrad`, with `V <- beta2 V + (1 - beta2) D^2`.

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model, and two moments of its size.
    Departures: none. Stock Adam is `initial_second_moment=0, bias_correction=True`.

    Args:
        beta1: The decay of the first moment.
        beta2: The decay of the second moment.
        epsilon: Added to the root of the second moment. Smaller is more adaptive.
        initial_second_moment: Where the second moment starts; by default at epsilon squared.
        bias_correction: Whether to make up for moments that start near zero.
    """
    checks.number("beta2", beta2, at_least=0, below=1)

    def second_moment(previous: jax.Array, square: jax.Array) -> jax.Array:
        return beta2 * previous + (1 - beta2) * square

    server = adaptive(second_moment, beta1, epsilon, initial_second_moment, beta2 if bias_correction else None)
    return _fedopt("fedadam", task, learning_rate, server, server_learning_rate, weighting, options)


@fj.tunable("learning_rate", "server_learning_rate")
def fedyogi(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    server_learning_rate: fj.Rate = 0.01,
    beta1: fj.Scalar = 0.9,
    beta2: fj.Scalar = 0.99,
    epsilon: fj.Scalar = 1e-3,
    initial_second_moment: fj.Scalar | None = None,
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.ClientOptions],
) -> fj.Algorithm:
    """FedAvg with Yogi on the server.

    As `fedadagrad`, with `V <- V - (1 - beta2) D^2 sign(V - D^2)`.

    Travels: the model down; its change up.
    Clients keep: nothing.
    Server holds: the model, and two moments of its size.
    Departures: none.

    Args:
        beta1: The decay of the first moment.
        beta2: How slowly the second moment moves.
        epsilon: Added to the root of the second moment. Smaller is more adaptive.
        initial_second_moment: Where the second moment starts; by default at epsilon squared.
    """
    checks.number("beta2", beta2, at_least=0, below=1)

    def second_moment(previous: jax.Array, square: jax.Array) -> jax.Array:
        return previous - (1 - beta2) * square * jnp.sign(previous - square)

    server = adaptive(second_moment, beta1, epsilon, initial_second_moment)
    return _fedopt("fedyogi", task, learning_rate, server, server_learning_rate, weighting, options)


def _fedopt(
    name: str,
    task: fj.Task,
    learning_rate: fj.Rate,
    server: Callable[[fj.Scalar], optax.GradientTransformation],
    server_rate: fj.Rate,
    weighting: fj.Weighting,
    options: fj.ClientOptions,
) -> fj.Algorithm:
    return fj.averaging(
        task, learning_rate, weighting=weighting, server_optimizer=server, server_learning_rate=server_rate, **options
    ).build(name)
