"""The time of a round among base stations that host digital twins. Our reading of arXiv 2011.09902."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees

SMALLEST_FRACTION = 0.1
_SMALLEST_SHARE = 1e-3
_DEEPEST_FADE = 1e-6


@dataclasses.dataclass(frozen=True)
class Latency:
    """The constants of the model.

    Attributes:
        cycles_per_example: What a station's processor spends on one example.
        bandwidth: Hertz, shared by the stations' uplinks.
        power: A station's transmit power, in watts.
        noise: Watts a hertz.
        downlink: Bits a second, at which a block is spread.
        gossip: The time of one doubling of those who have a message, in transmissions.
        cycles_per_bit: What a producer spends on verifying a block.
        small_batch_penalty: Stands in the cost for the extra rounds that small batches need.
    """

    cycles_per_example: fj.Scalar = 1e6
    bandwidth: fj.Scalar = 3e7
    power: fj.Scalar = 1.0
    noise: fj.Scalar = 4e-21
    downlink: fj.Scalar = 1e8
    gossip: fj.Scalar = 1.0
    cycles_per_bit: fj.Scalar = 10.0
    small_batch_penalty: fj.Scalar = 0.5

    def __post_init__(self) -> None:
        for name in ("cycles_per_example", "bandwidth", "power", "noise", "downlink"):
            checks.number(f"latency.{name}", getattr(self, name), above=0)
        for name in ("gossip", "cycles_per_bit", "small_batch_penalty"):
            checks.number(f"latency.{name}", getattr(self, name), at_least=0)


class Conditions(NamedTuple):
    """Each station's processor rate in hertz, and the gain of its channel."""

    frequencies: jax.Array
    gains: jax.Array


class Allocation(NamedTuple):
    """Each twin's station and the fraction of its examples that it trains on, and each station's share of the band."""

    stations: jax.Array
    fractions: jax.Array
    shares: jax.Array


def mean_gains(key: fj.Key, stations: int) -> jax.Array:
    """The path loss of stations that stand between 100 and 500 m from the macro station."""
    return 1e-4 * jax.random.uniform(key, (stations,), minval=100, maxval=500) ** -3.5


class EdgeNetwork(fj.Record):
    """The stations and the work before them.

    Attributes:
        nominal: The stations' top frequencies and mean gains.
        examples: The examples that each twin goes through at a fraction of 1; 0 for one that takes no part.
        producers: The stations that verify the block.
        bits: The size of a model.
        latency: The constants.
    """

    nominal: Conditions
    examples: jax.Array
    producers: jax.Array
    bits: int = fj.static()
    latency: Latency = fj.static()

    @property
    def size(self) -> int:
        return len(self.nominal.gains)

    def draw(self, key: fj.Key) -> Conditions:
        """A round's conditions: up to half of a processor is busy, and channels fade."""
        load_key, fading_key = jax.random.split(key)
        free = jax.random.uniform(load_key, (self.size,), minval=0.5, maxval=1)
        fading = jnp.maximum(jax.random.exponential(fading_key, (self.size,)), _DEEPEST_FADE)
        return Conditions(self.nominal.frequencies * free, self.nominal.gains * fading)

    def loads(self, allocation: Allocation) -> jax.Array:
        """The examples that each station goes through."""
        hosts = allocation.stations == jnp.arange(self.size)[:, None]
        return jnp.sum(jnp.where(hosts, allocation.fractions * self.examples, 0), axis=1)

    def computing(self, conditions: Conditions, loads: jax.Array) -> jax.Array:
        """Each station's seconds of training."""
        return loads * (self.latency.cycles_per_example / conditions.frequencies)

    def sending(self, conditions: Conditions, shares: jax.Array) -> jax.Array:
        """Each station's seconds to upload a model, and to gossip it to its peers."""
        latency = self.latency
        shares = jnp.maximum(shares, _SMALLEST_SHARE)
        band = latency.bandwidth * shares / shares.sum()
        rate = band * jnp.log1p(latency.power * conditions.gains / (band * latency.noise)) / math.log(2)
        return (1 + latency.gossip * math.log2(self.size)) * float(self.bits) / rate

    def seconds(self, conditions: Conditions, allocation: Allocation) -> jax.Array:
        """The slowest station's time, and then the block's."""
        latency = self.latency
        loads = self.loads(allocation)
        block = float(self.size * self.bits)
        busy = self.computing(conditions, loads) + self.sending(conditions, allocation.shares)
        spreading = latency.gossip * math.log2(len(self.producers)) * block / latency.downlink
        verifying = latency.cycles_per_bit * block / conditions.frequencies[self.producers].min()
        return jnp.where(loads > 0, busy, 0).max() + spreading + verifying

    def cost(self, conditions: Conditions, allocation: Allocation) -> jax.Array:
        """The seconds, and a penalty without which the best batch would always be the smallest."""
        thrift = trees.safe_divide(self.examples.sum(), self.loads(allocation).sum())
        return self.seconds(conditions, allocation) * (1 + self.latency.small_batch_penalty * thrift)
