"""The task that a config's model and data make."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax

from fedjax_lib import augment, datasets, models
from fedjax_lib.core.base.types import Batch, Key, PyTree
from fedjax_lib.core.tasks.freezing import freeze
from fedjax_lib.core.tasks.supervised import classification, next_token, regression
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.building.factories import blaming, build
from fedjax_lib.experiment.config import catalogue
from fedjax_lib.experiment.config.schema import Config
from fedjax_lib.experiment.config.settings import arguments_of
from fedjax_lib.experiment.config.validation import is_next_token


def build_task(config: Config, source: datasets.Source) -> Task:
    keys = config.augment
    if keys.fill != "constant" and not keys.crop:
        raise UsageError(f"augment.fill={keys.fill} says how crops are padded, and there are none. Set augment.crop=4.")
    augments = [
        *([augment.crop(keys.crop, keys.fill)] if keys.crop else []),
        *([augment.flip()] if keys.flip else []),
        *([augment.cutout(keys.cutout)] if keys.cutout else []),
    ]
    module = build_module(config, source)
    dtype = config.execution.compute_dtype
    kind: Callable[..., Task] = source.task or (classification if source.classes else regression)
    if is_next_token(source):
        kind = partial(next_token, pad_id=0)
    options: dict[str, Any] = {
        "augment": augment.chain(*augments) if augments else None,
        "convolution": None if config.execution.convolution == "auto" else config.execution.convolution,
        "compute_dtype": None if dtype == "float32" else dtype,
    }
    with blaming(config, "model"):
        given = {name: value for name, value in options.items() if value is not None}
        task = dataclasses.replace(module, **given) if isinstance(module, Task) else kind(module, **given)
    if config.pans.encoding == "none":
        return task
    if config.algorithm.name == "pans":
        raise UsageError("pans.encoding would add a second encoding to the method's. Set algorithm.encoding instead.")
    with blaming(config, "pans"):
        return models.PositionAware(**config.pans.model_dump()).added_to(task)


def with_frozen_part(config: Config, task: Task) -> Task:
    """`task`, of which only `model.trainable` is trained."""
    if (part := config.model.trainable) is None:
        return task
    with blaming(config, "model"):
        partly = freeze(task, [each.strip() for each in part.split(",")] if isinstance(part, str) else part)

    def init(key: Key, batch: Batch) -> PyTree:
        try:
            return partly.init(key, batch)
        except UsageError as error:
            jax.eval_shape(task.init, key, batch)  # A fault of the model itself is not this key's.
            raise UsageError(f"model.trainable={part} does not fit the model: {error}") from None

    return dataclasses.replace(partly, init=init)


def build_module(config: Config, source: datasets.Source) -> Any:
    """The Flax module, or the whole task if a user's factory gives one."""
    name = config.model.name
    if name in models.MODELS:
        wanted = ("char_lstm",) if is_next_token(source) else ("text", "sentence")
        if source.vocabulary is not None and name not in wanted:
            raise UsageError(f"model.name={name} cannot read this text. Set model.name={wanted[0]}.")
        if source.vocabulary is None and name in ("text", "sentence", "char_lstm"):
            raise UsageError(f"model.name={name} reads text, and this data is none. Choose another model.")
    arguments = arguments_of(catalogue.find("model", name))
    filled = dict[str, Any]()
    if "outputs" in arguments:
        filled["outputs"] = source.outputs or source.classes or source.train["y"][0].size
    if "rngs" in arguments:
        from flax import nnx

        filled["rngs"] = nnx.Rngs(config.seed)
    return build(config, "model", **filled)
