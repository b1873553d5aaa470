"""Cohorts that every client joins independently."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.randomness import permute
from fedjax_lib.core.base.types import Key
from fedjax_lib.core.exchange.sampling import Draw, Law, Sampler, Sampling

_OVERFLOW_CHANCE = 1e-12


def poisson(rate: float = 0.1) -> Sampler:
    """Every client takes part independently, so the cohort's size varies.

    The cohort has places for all but one round in 10^12, in which a random part of it is cut. An empty place takes
    no time.

    Args:
        rate: The chance that a client takes part in a round.
    """
    checks.number("rate", rate, above=0, at_most=1)
    return _poisson(float(rate))


@functools.lru_cache(64)  # The same rate gives the same sampler, and so the same compiled program.
def _poisson(rate: float) -> Sampler:
    def places(clients: int) -> int:
        mean = rate * clients
        surprise = -math.log(_OVERFLOW_CHANCE)
        return min(clients, math.ceil(mean + math.sqrt(2 * mean * surprise) + 2 * surprise / 3))  # Bernstein's bound.

    def draw(sampling: Sampling) -> Draw:
        count_key, order_key = jax.random.split(sampling.key)
        clients = sampling.data.participants
        positions = jnp.arange(sampling.size)
        joined = binomial(count_key, clients, float(np.float32(rate)), sampling.size)  # The rate as it is accounted.
        return Draw(permute(order_key, positions, clients), positions < joined)

    return Sampler(f"poisson(rate={rate})", draw, size=places, reads_state=False, law=Law("poisson", rate))


def binomial(key: Key, trials: int, chance: float, most: int) -> jax.Array:
    """A binomial count, cut at `most`, from 64 random bits and a table made in float64.

    `jax.random.binomial` computes in float32, and its law is off by some percent for millions of trials.
    """
    from scipy.stats import binom

    least = max(0, math.floor(trials * chance - 10 * math.sqrt(trials * chance)))  # Fewer has a chance below 2^-64.
    at_most = np.minimum(binom.cdf(np.arange(least, most), trials, chance), np.nextafter(1, 0))
    high, low = (words.astype(np.uint32) for words in np.divmod(np.ldexp(at_most, 64).astype(np.uint64), 2**32))
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    return least + jnp.sum((first > high) | ((first == high) & (second >= low)))
