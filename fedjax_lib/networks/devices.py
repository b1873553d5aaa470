"""Networks of unequal devices that each have a connection of their own. A round waits for its slowest member."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.types import Key, Scalar
from fedjax_lib.networks.meter import Cost, Load, Network


def mobile(
    example_seconds: Scalar = 1e-3,
    *,
    download_rate: Scalar = 2e7,
    upload_rate: Scalar = 5e6,
    latency: Scalar = 0.05,
    compute_power: Scalar = 2.0,
    radio_power: Scalar = 1.0,
    spread: Scalar = 0.5,
    seed: int = 0,
) -> Network:
    """Devices that download, train and upload in turn, each at speeds of its own.

        seconds = max_k (compute_k + radio_k + latency for each way that is used)
        joules  = sum_k (compute_power compute_k + radio_power radio_k)

    Args:
        example_seconds: The median device's time to train on one example. Set it to suit the model.
        download_rate: The median device's bits a second from the server.
        upload_rate: Its bits a second to the server.
        latency: The seconds that each way adds to a round.
        compute_power: The watts of a device that trains.
        radio_power: The watts of one that sends or receives.
        spread: How far devices differ: the deviation of the logarithm of a processor's speed, and of a connection's.
        seed: Decides which devices are slow.
    """
    for name, value in {"download_rate": download_rate, "upload_rate": upload_rate}.items():
        checks.number(name, value, above=0)
    powers = {"compute_power": compute_power, "radio_power": radio_power}
    for name, value in {"example_seconds": example_seconds, "latency": latency, "spread": spread, **powers}.items():
        checks.number(name, value, at_least=0)
    checks.count("seed", seed, at_least=0)

    def cost(load: Load) -> Cost:
        processor, connection = slowness(load.cohort.clients, spread, seed)
        compute = processor * example_seconds * load.examples
        radio = connection * 8 * (load.bytes_down / download_rate + load.bytes_up / upload_rate)
        waiting = latency * (jnp.sign(load.bytes_down) + jnp.sign(load.bytes_up))
        return Cost(jnp.max(compute + radio + waiting), jnp.sum(compute_power * compute + radio_power * radio))

    return Network("mobile", cost)


def heavy_tailed(seconds: Scalar = 1.0, *, spread: Scalar = 1.0, power: Scalar = 1.0, seed: int = 0) -> Network:
    """A client's whole turn takes a log-normal factor of its own times exponential noise, whatever it does in it.

    Args:
        seconds: The mean turn of the median device.
        spread: The deviation of the factor's logarithm.
        power: The watts of a device during its turn.
        seed: Decides which devices are slow.
    """
    checks.number("seconds", seconds, above=0)
    checks.number("spread", spread, at_least=0)
    checks.number("power", power, at_least=0)
    checks.count("seed", seed, at_least=0)

    def cost(load: Load) -> Cost:
        turns = seconds * load.responds * durations(load.cohort.clients, load.keys, spread, seed)
        return Cost(turns.max(), power * turns.sum())

    return Network("heavy_tailed", cost)


def durations(clients: jax.Array, keys: Key, spread: Scalar, seed: int) -> jax.Array:
    """A turn of each of `clients` under `heavy_tailed`, given a key for each turn."""
    noise = jax.vmap(lambda key: jax.random.exponential(derive(key, Purpose.FAULTS, 0)))(keys)
    return slowness(clients, spread, seed)[0] * noise


def slowness(clients: jax.Array, spread: Scalar, seed: int) -> jax.Array:
    """Two rows of log-normal factors, on the times of the clients' processors and of their connections."""
    return jnp.exp(spread * traits(partial(jax.random.normal, shape=(2,)), clients, seed).T)


def traits(draw: Callable[[Key], jax.Array], clients: jax.Array, seed: int) -> jax.Array:
    """What `draw` gives each of `clients`, the same in every round. It costs by them, not by the population."""
    return jax.vmap(lambda client: draw(derive(jax.random.key(seed), Purpose.FAULTS, client)))(clients)
