"""A method's real-valued settings as arguments of its programs, so that other values need no compiling."""

import jax
import numpy as np
from jax.typing import ArrayLike

from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.round.algorithm import NOT_TRACEABLE, Algorithm, Hyperparameters
from fedjax_lib.datasets import Source
from fedjax_lib.experiment.building.methods import METHOD_SECTIONS, build_algorithm
from fedjax_lib.experiment.config.schema import Config

Reals = dict[tuple[str, str], ArrayLike]
"""Real-valued settings of a method, by section and key."""


def reals_of(config: Config) -> Reals:
    """A setting of 0 often leaves out some work and its state, so it is compiled in."""
    settings = ((section, key, value) for section in METHOD_SECTIONS for key, value in getattr(config, section))
    return {(section, key): value for section, key, value in settings if isinstance(value, float) and value != 0}


def with_reals(config: Config, reals: Reals) -> Config:
    config = config.model_copy()
    for (section, key), value in reals.items():
        setattr(config, section, getattr(config, section).model_copy(update={key: value}))
    return config


def without_reals(config: Config) -> Config:
    """The same for all configs that differ only in these settings."""
    return with_reals(config, dict.fromkeys(reals_of(config), 1.0))


def traced_reals(config: Config, source: Source, data: FederatedData) -> Reals:
    """Those settings from which the method can be built without their values.

    A protocol of `secure` runs on the host, and a user's own factory may not expect a tracer.
    """

    def builds(reals: Reals) -> bool:
        try:
            jax.eval_shape(lambda reals: build_algorithm(with_reals(config, reals), source, data) and None, reals)
        except NOT_TRACEABLE:
            return False
        return True

    def is_ours(section: str) -> bool:
        return section != "secure" and ":" not in getattr(getattr(config, section), "name", "")

    reals: Reals = {name: np.array(value) for name, value in reals_of(config).items() if is_ours(name[0])}
    return reals if builds(reals) else {name: value for name, value in reals.items() if builds({name: value})}


def taking_reals(algorithm: Algorithm, config: Config, source: Source, data: FederatedData) -> Algorithm:
    """`algorithm`, as built from `config`, with programs that serve for any values of those settings."""

    def build(reals: Reals) -> Algorithm:
        return build_algorithm(with_reals(config, reals), source, data)

    return algorithm.taking(Hyperparameters(traced_reals(config, source, data), build))
