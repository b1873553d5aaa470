"""The task that a config's model and data make."""

from fedjax_lib import augment, datasets
from fedjax_lib.core.task import Task
from fedjax_lib.core.tasks.supervised import classification, regression
from fedjax_lib.experiment.factories import build
from fedjax_lib.experiment.schema import Config


def build_task(config: Config, source: datasets.Source) -> Task:
    keys = config.augment
    augments = [
        *([augment.crop(keys.crop)] if keys.crop else []),
        *([augment.flip()] if keys.flip else []),
        *([augment.cutout(keys.cutout)] if keys.cutout else []),
    ]
    module = build(config, "model", source.classes or source.train["y"][0].size)
    kind, dtype = classification if source.classes else regression, config.execution.compute_dtype
    return kind(
        module,
        augment=augment.chain(*augments) if augments else None,
        convolution=config.execution.convolution,
        compute_dtype=None if dtype == "float32" else dtype,
    )
