"""FEDL's wireless cell: devices that upload in turn, at the frequencies and powers that cost least.

Dinh et al., Federated Learning over Wireless Networks, arXiv 1910.13067. The constants are those of the authors' code.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Scalar
from fedjax_lib.errors import UsageError
from fedjax_lib.networks.devices import traits
from fedjax_lib.networks.meter import Cost, Load, Network

_HALVINGS = 30


class Computing(NamedTuple):
    """Each device's hertz, and what the work then costs. Devices compute side by side."""

    frequencies: jax.Array
    seconds: jax.Array
    joules: jax.Array


class Uploading(NamedTuple):
    """Each device's watts and airtime, and what the uploads then cost. Devices send in turn."""

    powers: jax.Array
    airtimes: jax.Array
    seconds: jax.Array
    joules: jax.Array


class Hardware(NamedTuple):
    """What differs between devices."""

    cycles_per_bit: jax.Array
    max_frequency: jax.Array
    gain: jax.Array


def time_shared(kappa: Scalar = 1.0, *, bandwidth: Scalar = 1e6, seed: int = 0) -> Network:
    """FEDL's cell, whose devices upload in turn and choose frequencies and powers to minimise joules + kappa seconds.

    A device works through the stored bits of its examples. The downlink is free.

    Args:
        kappa: The price of time, in joules a second.
        bandwidth: The hertz of the channel.
        seed: Decides the devices' processors and channels.
    """
    checks.number("kappa", kappa, above=0)
    checks.number("bandwidth", bandwidth, above=0)
    checks.count("seed", seed, at_least=0)

    def cost(load: Load) -> Cost:
        computing, uploading = allocate(load, kappa, bandwidth, seed)
        return Cost(computing.seconds + uploading.seconds, computing.joules + uploading.joules)

    return Network("time_shared", cost)


def allocate(load: Load, kappa: Scalar, bandwidth: Scalar, seed: int) -> tuple[Computing, Uploading]:
    """Both problems, for the devices of one round."""
    devices = hardware(load.cohort.clients, seed)
    example_bits = 8.0 * trees.size_in_bytes(load.cohort.data.example)
    return (
        cpu_frequencies(devices.cycles_per_bit * example_bits * load.examples, devices.max_frequency, kappa),
        upload_powers(8 * np.log(2) * load.bytes_up, devices.gain, kappa, bandwidth=bandwidth),
    )


def hardware(clients: jax.Array, seed: int = 0) -> Hardware:
    """The authors' devices: 10 to 30 cycles a bit, at most 1 to 2 GHz, and a faded channel over 2 to 50 metres."""
    cycles, speed, distance, fading = traits(partial(jax.random.uniform, shape=(4,), minval=1e-7), clients, seed).T
    return Hardware(jnp.floor(10 + 21 * cycles), 1e9 * (1 + speed), -jnp.log(fading) * 1e-4 / (2 + 48 * distance) ** 4)


def cpu_frequencies(
    cycles: ArrayLike, max_frequency: Scalar, kappa: Scalar, *, min_frequency: Scalar = 3e8, alpha: Scalar = 2e-28
) -> Computing:
    """The first problem: minimise `sum_n alpha / 2 cycles_n f_n^2 + kappa max_n cycles_n / f_n`.

    Args:
        cycles: Each device's work. One without any enters no sum and no maximum.
        max_frequency: The devices' highest frequency in hertz, for all or for each.
        kappa: The price of time, in joules a second.
        min_frequency: Their lowest.
        alpha: Twice the effective capacitance of a chip.
    """
    checks.number("kappa", kappa, above=0)
    checks.number("alpha", alpha, above=0)
    _require_range("frequency", min_frequency, max_frequency)
    cycles = jnp.asarray(cycles, float)
    leisurely = cycles / min_frequency
    # Only the devices that would miss a deadline at their lowest frequency pull on it, the slowest first.
    order = jnp.argsort(leisurely, descending=True)
    unit = cycles.max()
    cubes = jnp.cumsum(trees.safe_divide(cycles[order], unit) ** 3)  # In this unit they cannot overflow.
    balanced = unit * jnp.cbrt(alpha) * jnp.cbrt(jnp.where(cubes > 0, cubes, 1) / kappa)
    seconds = jnp.maximum(jnp.max(cycles / max_frequency), jnp.minimum(balanced, leisurely[order]).max())
    frequencies = jnp.clip(trees.safe_divide(cycles, seconds), min_frequency, max_frequency)
    return Computing(frequencies, seconds, jnp.sum(cycles * (jnp.sqrt(alpha / 2) * frequencies) ** 2))


def upload_powers(
    nats: ArrayLike,
    gains: ArrayLike,
    kappa: Scalar,
    *,
    bandwidth: Scalar = 1e6,
    noise: Scalar = 1e-10,
    min_power: Scalar = 0.2,
    max_power: Scalar = 1.0,
) -> Uploading:
    """The second problem: minimise `sum_n (p_n + kappa) tau_n`, where `nats / tau = bandwidth ln(1 + gain p / noise)`.

    Args:
        nats: The size of an upload, for all or for each: its bits times ln 2. A device with none costs nothing.
        gains: Each device's channel gain.
        kappa: The price of time, in joules a second.
        bandwidth: The hertz of the channel.
        noise: Its noise in watts.
        min_power: The devices' lowest power in watts, for all or for each.
        max_power: Their highest.
    """
    for name, value in {"kappa": kappa, "bandwidth": bandwidth, "noise": noise}.items():
        checks.number(name, value, above=0)
    _require_range("power", min_power, max_power)
    if not checks.is_traced(gains) and not np.all(np.asarray(gains) > 0):
        raise UsageError(f"gains must all be above 0; got {gains!s}.")
    quality = jnp.asarray(gains, float) / noise
    efficiency = _balance(kappa * quality, jnp.log1p(quality * min_power), jnp.log1p(quality * max_power))
    powers = jnp.expm1(efficiency) / quality
    airtimes = jnp.asarray(nats, float) / (bandwidth * efficiency)
    return Uploading(powers, airtimes, airtimes.sum(), jnp.sum(powers * airtimes))


@jax.jit
def _balance(price: jax.Array, lowest: jax.Array, highest: jax.Array) -> jax.Array:
    """The `x` within the bounds that is nearest to solving `e^x (x - 1) + 1 = price`. JAX has no Lambert W."""

    def excess(x: jax.Array) -> jax.Array:
        series = x**2 * (1 / 2 + x * (1 / 3 + x * (1 / 8 + x / 30)))
        return jnp.where(x < 0.02, series, x * jnp.exp(x) - jnp.expm1(x)) - price

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        middle = (bounds[0] + bounds[1]) / 2
        return trees.select(excess(middle) > 0, (bounds[0], middle), (middle, bounds[1]))

    near = jax.lax.stop_gradient(jax.lax.fori_loop(0, _HALVINGS, halve, (lowest, highest))[0])
    # A step of Newton's gives the last digits, and the root's derivative.
    return jnp.clip(near - excess(near) / (near * jnp.exp(near)), lowest, highest)


def _require_range(name: str, lowest: Scalar, highest: Scalar) -> None:
    if checks.is_traced((lowest, highest)):
        return
    if not np.all(np.greater(lowest, 0) & np.less_equal(lowest, highest)):
        raise UsageError(f"min_{name} must be above 0 and at most max_{name}; got {lowest} and {highest}.")
