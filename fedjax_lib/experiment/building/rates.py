"""A method's learning rates under the schedules of a config."""

from collections.abc import Iterator

import optax

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Rate, Scalar
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.step.client import Work
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.building.factories import blaming, build
from fedjax_lib.experiment.config.catalogue import SCHEDULED_RATES
from fedjax_lib.experiment.config.schema import Config


def scheduled_rates(config: Config, data: FederatedData | None) -> dict[str, Rate]:
    """The arguments of the method that are schedules. Without `data`, they serve only to build it."""
    settings = config.algorithm.arguments()
    rates = {}
    for section, argument in SCHEDULED_RATES.items():
        if (schedule := build(config, section)) is None:
            continue
        if argument not in settings:
            raise UsageError(f"{config.algorithm.name} has no {argument}, so leave {section} out.")
        if settings[argument] is None:
            raise UsageError(f"{section} scales algorithm.{argument}, which is unset. Give it a value.")
        if isinstance(settings[argument], tuple):
            raise UsageError(
                f"{section} scales one algorithm.{argument} for all clients, and this is a list. Give one number, or "
                f"leave {section} out and set algorithm.{argument}_decay."
            )
        with blaming(config, "algorithm"):
            checks.rate(argument, settings[argument])
        # A method that has `decay_steps`, as local SGD does, reads its clients' schedule at every step.
        counts_steps = section == "schedule" and "decay_steps" in settings
        period = _steps_a_round(config, data) if counts_steps and data is not None else 1
        rates[argument] = _scaled(settings[argument], schedule, period)
    return rates


def schedule_notes(config: Config) -> Iterator[str]:
    """Of schedules that end before the run does, as they do once it is resumed for more rounds."""
    for section, argument in SCHEDULED_RATES.items():
        keys = getattr(config, section)
        if hasattr(keys, "final") and getattr(keys, "horizon", config.rounds) < config.rounds:
            yield f"{section} ends with round {keys.horizon}. Later rounds use {keys.final:g} times the {argument}."


def _scaled(rate: Scalar, schedule: optax.Schedule, period: int) -> Rate:
    return lambda count: rate * schedule(count // period)


def _steps_a_round(config: Config, data: FederatedData) -> int:
    keys = config.cohort
    epochs, steps = (max(each) if isinstance(each, list) else each for each in (keys.epochs, keys.steps))
    with blaming(config, "cohort"):
        work = Work(None if keys.batch_size == "full" else keys.batch_size, epochs, steps)
    return max(1, work.total_steps(data.train, data.train.largest))
