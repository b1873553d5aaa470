"""A shared band with Rayleigh fading, and a deadline. The formulas are our reading of arXiv 2105.00872."""

import dataclasses
from typing import Any, TypedDict

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.types import Key, Scalar
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.uplink import Position, Uplink, Upload
from fedjax_lib.core.step.client import Client, Work
from fedjax_lib.errors import UsageError
from fedjax_lib.networks.devices import traits
from fedjax_lib.networks.links import Aggregation, Passage, losing, require_chance
from fedjax_lib.networks.meter import Cost, Load, Network

_GAIN_AT_ONE_METRE = 1e-4
_PATH_LOSS = 3.5


@dataclasses.dataclass(frozen=True, eq=False)
class FadingCell:
    """The settings of `rayleigh`, and its formulas. `places` is the cohort's size. All arguments broadcast."""

    bandwidth: Scalar
    efficiency: Any
    power: Any
    noise_density: Scalar
    nearest: Scalar
    farthest: Scalar
    loss_rate: Scalar | None
    slack: Scalar | None
    mean_delay: Scalar
    step_seconds: Scalar
    step_joules: Scalar
    seed: int

    def distances(self, clients: jax.Array) -> jax.Array:
        return self.nearest + (self.farthest - self.nearest) * traits(jax.random.uniform, clients, self.seed)

    def bit_rate(self, places: Any) -> Any:
        return self.efficiency * self.bandwidth / places

    def link_chance(self, distance: Scalar, places: Any) -> jax.Array:
        """The chance that the faded channel carries that rate."""
        if self.loss_rate is not None:
            return 1 - self.loss_rate + jnp.zeros_like(distance)
        noise = self.noise_density * self.bandwidth / places / _GAIN_AT_ONE_METRE * distance**_PATH_LOSS
        return jnp.exp(-jnp.expm1(self.efficiency * jnp.log(2)) * noise / self.power)

    def ready_chance(self, spare_steps: Scalar = 0) -> Scalar:
        """The chance of meeting the deadline, for a client with so many steps fewer than the largest."""
        return 1.0 if self.slack is None else -jnp.expm1(-self._spare_seconds(spare_steps) / self.mean_delay)

    def delay(self, key: Key) -> jax.Array:
        return self.mean_delay * jax.random.exponential(derive(key, Purpose.FAULTS))

    def is_ready(self, delay: jax.Array, spare_steps: Scalar) -> jax.Array:
        return jnp.ones_like(delay, bool) if self.slack is None else delay <= self._spare_seconds(spare_steps)

    def cost(self, load: Load) -> Cost:
        """The late send nothing, so the round's bytes are those of the ready."""
        cohort = load.cohort
        longest = _longest(cohort.work, cohort.data)
        delays = jax.vmap(lambda key: self.delay(derive(key, Purpose.UPLINK, Position.LINK, 0)))(load.keys)
        if self.slack is None:
            waiting = jnp.max(load.responds * (load.steps * self.step_seconds + delays))
        else:
            waiting = load.asked.any() * (longest * self.step_seconds + self.slack)
        senders = jnp.sum(load.responds & self.is_ready(delays, longest - load.steps))
        airtime = 8 * load.bytes_up.sum() / self.bit_rate(cohort.size)
        joules = self.step_joules * load.steps.sum() + self.power * airtime
        return Cost(waiting + airtime / jnp.maximum(senders, 1), joules)

    def _spare_seconds(self, spare_steps: Scalar) -> Scalar:
        assert self.slack is not None
        return self.slack + spare_steps * self.step_seconds


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Rayleigh(Network):
    """The network of `rayleigh`, with the formulas from which its costs can be foreseen."""

    link: Uplink = dataclasses.field()
    cell: FadingCell


class RayleighOptions(TypedDict, total=False):
    """The settings that a method hands on to `rayleigh`."""

    bandwidth: Scalar
    efficiency: Scalar
    power: Scalar
    noise_density: Scalar
    nearest: Scalar
    farthest: Scalar
    loss_rate: Scalar | None
    slack: Scalar | None
    mean_delay: Scalar
    step_seconds: Scalar
    step_joules: Scalar
    aggregation: Aggregation
    seed: int


def rayleigh(
    bandwidth: Scalar = 1e7,
    *,
    efficiency: Scalar = 2.0,
    power: Scalar = 0.1,
    noise_density: Scalar = 4e-21,
    nearest: Scalar = 50.0,
    farthest: Scalar = 250.0,
    loss_rate: Scalar | None = None,
    slack: Scalar | None = 0.3,
    mean_delay: Scalar = 0.1,
    step_seconds: Scalar = 0.01,
    step_joules: Scalar = 0.005,
    aggregation: Aggregation = "received_mean",
    seed: int = 0,
) -> Rayleigh:
    """A band that the cohort shares, in which uploads fade or miss a deadline. The downlink is free and reliable.

    Each of the cohort's `K` places has `b = bandwidth / K`. At the deadline, those who are ready send their `S` bits
    for `T_u = S / (efficiency b)` seconds. With the mean gain `g = 1e-4 distance^-3.5`:

        ready:    steps step_seconds + Exponential(mean_delay) <= deadline
        arrives:  with chance exp(-(2^efficiency - 1) b noise_density / (power g))
        seconds = deadline + T_u;   joules = sum_k (steps step_joules + [ready] power T_u)

    Args:
        bandwidth: The hertz that the cohort shares.
        efficiency: Bits a second and hertz. Faster uploads fade more often.
        power: The watts of a client that sends.
        noise_density: The receiver's noise, in watts a hertz.
        nearest: Clients' distances are uniform from this many metres.
        farthest: And up to this many.
        loss_rate: The chance that an upload is lost, in place of the one that fading gives.
        slack: The deadline is this many seconds after the largest client's steps would end. With none, the round
            waits for everyone.
        mean_delay: The mean of the seconds by which a client is out of step.
        step_seconds: The time of a local step.
        step_joules: Its energy.
        aggregation: The "received_mean" leans to the clients with good links. "inverse_probability" divides each
            change by its chance of arriving, which must be at least 0.05, and is unbiased.
        seed: Decides the distances.
    """
    cell = FadingCell(
        bandwidth, efficiency, power, noise_density, nearest, farthest, loss_rate,
        slack, mean_delay, step_seconds, step_joules, seed,
    )  # fmt: skip
    _check(cell)

    def send(upload: Upload, client: Client) -> Passage:
        with jax.ensure_compile_time_eval():
            least = cell.ready_chance() * cell.link_chance(farthest, upload.places)
        require_chance("The link of the farthest client", least, aggregation)
        spare_steps = _longest(client.work, client.data) - client.steps
        ready = cell.is_ready(cell.delay(client.key), spare_steps)
        link = cell.link_chance(cell.distances(client.id[None])[0], upload.places)
        arrives = ready & (jax.random.uniform(client.key) < link)
        return Passage(arrives, cell.ready_chance(spare_steps) * link, jnp.uint32(upload.wire_bytes) * ready)

    return Rayleigh("rayleigh", cell.cost, link=losing("rayleigh", send, aggregation), cell=cell)


def _longest(work: Work, data: FederatedData) -> int:
    return work.total_steps(data.train, data.train.largest)


def _check(cell: FadingCell) -> None:
    for name in ("bandwidth", "efficiency", "power", "nearest", "farthest", "mean_delay"):
        checks.number(name, getattr(cell, name), above=0)
    for name in ("noise_density", "step_seconds", "step_joules"):
        checks.number(name, getattr(cell, name), at_least=0)
    if cell.loss_rate is not None:
        checks.number("loss_rate", cell.loss_rate, at_least=0, at_most=1)
    if cell.slack is not None:
        checks.number("slack", cell.slack, above=0)
    checks.count("seed", cell.seed, at_least=0)
    if not checks.is_traced((cell.nearest, cell.farthest)) and cell.nearest > cell.farthest:
        raise UsageError(f"nearest must be at most farthest, {cell.farthest}; got {cell.nearest}.")
