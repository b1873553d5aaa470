"""The algorithm of a config, with the arguments that no TOML value can fill."""

from fedjax_lib import datasets
from fedjax_lib.core.algorithm import Algorithm
from fedjax_lib.core.data import FederatedData
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment import catalogue
from fedjax_lib.experiment.factories import build
from fedjax_lib.experiment.schema import Config
from fedjax_lib.experiment.settings import arguments_of
from fedjax_lib.experiment.tasks import build_task


def build_algorithm(config: Config, source: datasets.Source, data: FederatedData) -> Algorithm:
    extras = {}
    if (aggregator := build(config, "aggregator")) is not None:
        if "aggregator" not in arguments_of(catalogue.find("algorithm", config.algorithm.name)):
            raise UsageError(f"{config.algorithm.name} averages no replies, so aggregator.name must be 'mean'.")
        extras["aggregator"] = aggregator
    return build(config, "algorithm", build_task(config, source), **extras)
