"""A finished run's models, and prediction with them."""

import dataclasses
from functools import cached_property
from typing import Any

import jax
import numpy as np
from flax import serialization

from fedjax_lib.core.compiling import Program
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.state import State
from fedjax_lib.core.task import Task, as_logits
from fedjax_lib.core.types import PyTree
from fedjax_lib.datasets import Encoding, Source
from fedjax_lib.datasets.source import Pixels
from fedjax_lib.environments.tasks import ControlTask
from fedjax_lib.errors import UsageError, unknown
from fedjax_lib.experiment import team
from fedjax_lib.experiment.building.assemble import Experiment, assemble
from fedjax_lib.experiment.building.methods import build_method
from fedjax_lib.experiment.building.tasks import build_module
from fedjax_lib.experiment.config.validation import validate
from fedjax_lib.experiment.stored.checkpoints import Checkpoints
from fedjax_lib.experiment.stored.folder import FORMAT, RunFolder, read_json

_ROWS_AT_ONCE = 256


def save_model(folder: RunFolder, experiment: Experiment, state: State) -> None:
    """Write the global model, if it is plain dicts of arrays, and what using it takes without the training data."""
    model, data, source = experiment.algorithm.global_model(state), experiment.plain_data, experiment.source
    if _is_plain(model):
        folder.write(folder.model, serialization.msgpack_serialize(jax.tree.map(team.whole, model)))
    else:
        folder.remove(folder.model)
    signature = {
        "format": FORMAT,
        "stage": state.stage,
        "fields": {name: [list(row.shape[1:]), row.dtype.name] for name, row in data.example.items()},
        "classes": data.about.classes and list(data.about.classes),
        "vocabulary": source.vocabulary,
        "pixels": dataclasses.asdict(data.preprocess) if isinstance(data.preprocess, Pixels) else None,
        "stands_alone": "y" in data.example and isinstance(data.preprocess, Pixels | None),
    }
    folder.write_json(folder.signature, signature)


class Trained:
    """The models of a run folder. The training data is loaded only for what cannot do without it."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._config = folder, validate(folder.read_request())
        self._signature = read_json(folder.signature) if folder.summary.is_file() else {}
        if not self._signature:
            raise UsageError(f"The run in {folder.path} has not ended. Finish it: fedjax-lib resume {folder.path}")
        self._predictors: dict[Task, Any] = {}

    @cached_property
    def restored(self) -> tuple[Experiment, State]:
        config = self._config.model_copy(deep=True)
        config.execution.devices = min(config.execution.devices or 1, jax.device_count())
        experiment = assemble(config)
        return experiment, Checkpoints(self._folder.checkpoints, experiment).latest(experiment.init())

    @cached_property
    def encoding(self) -> Encoding | None:
        path = self._folder.encoding
        return Encoding.from_json(path.read_text("utf-8")) if path.is_file() else None

    @property
    def classes(self) -> np.ndarray | None:
        """Names that are all whole numbers are those numbers."""
        if (names := self._signature["classes"]) is None:
            return None
        are_numbers = all(name.removeprefix("-").isdecimal() and str(int(name)) == name for name in names)
        return np.array(names).astype(np.int64 if are_numbers else object)

    @cached_property
    def module(self) -> Any:
        return build_module(self._config, self._source)

    def model(self, client: int | str | None) -> PyTree:
        if client is None and self._folder.model.is_file():
            return serialization.msgpack_restore(self._folder.model.read_bytes())
        experiment, state = self.restored
        algorithm, data = experiment.algorithm, experiment.plain_data
        if client is not None:
            return algorithm.client_model(state, _id_of(client, data), jax.device_put(data), experiment.key)
        if (model := algorithm.global_model(state)) is None:
            raise UsageError(f"{algorithm.name} has no global model. Name a client, as in client=0.")
        return model

    def batch(self, rows: Any, decimal: str | None) -> dict[str, Any]:
        """New rows as a batch that the task reads. All fields but "x" are zeros."""
        fields = self._signature["fields"]
        if "y" not in fields and isinstance(self.task, ControlTask):
            raise UsageError(
                "This run learned to act, and predicts nothing from rows. Draw a policy's actions with "
                "run.task.act(run.model(), observations, key), or read Q values with run.module.apply."
            )
        x = self.encoding.transform(rows, decimal) if self.encoding else np.asarray(rows)
        shape, dtype = fields["x"]
        if (
            x.ndim < 1
            or x.dtype.kind not in "iufb"
            or [n for n in x.shape[1:] if n != 1] != [n for n in shape if n != 1]
        ):
            raise UsageError(f"rows must be numbers of shape {('rows', *shape)}; got {x.dtype} of shape {x.shape}.")
        if dtype == "uint8" and x.dtype.kind == "f":
            raise UsageError("rows must hold whole numbers from 0 to 255, as the training images did; got floats.")
        batch = {name: np.zeros((len(x), *shape), dtype) for name, (shape, dtype) in fields.items()}
        batch["x"] = x.reshape(len(x), *shape).astype(dtype)
        return {**(self._source.preprocess or dict)(batch), "mask": np.ones(len(x), bool)}

    def outputs(self, rows: Any, client: int | str | None, decimal: str | None) -> np.ndarray:
        """One logit a class, or amounts in the units of the label."""
        model, batch, task = self.model(client), self.batch(rows, decimal), self.task
        task.require("predict")
        predict = self._predictors.setdefault(task, Program(lambda model, batch: task.infer("predict", model, batch)))
        starts = range(0, max(len(batch["mask"]), 1), _ROWS_AT_ONCE)
        parts = [predict(model, {name: x[at : at + _ROWS_AT_ONCE] for name, x in batch.items()}) for at in starts]
        outputs = np.concatenate(parts)
        if self.classes is not None:
            return np.asarray(as_logits(outputs))  # type: ignore[arg-type]
        if "y" in batch:
            outputs = outputs.reshape(batch["y"].shape)
        target = self.encoding.target if self.encoding else {}
        return outputs * np.asarray(target.get("deviation", 1)) + np.asarray(target.get("mean", 0))

    @cached_property
    def task(self) -> Task:
        alone = self._signature["stands_alone"] and self._config.repair.after is None
        algorithm = build_method(self._config, self._source) if alone else self.restored[0].algorithm
        return (algorithm.stages[self._signature["stage"]].algorithm if algorithm.stages else algorithm).task

    @cached_property
    def _source(self) -> Source:
        """The data's source, or one row of zeros in its place where that is enough to build the model."""
        signature = self._signature
        if not signature["stands_alone"]:
            return dataclasses.replace(self.restored[0].source, preprocess=self.restored[0].data.preprocess)
        row = {name: np.zeros((1, *shape), dtype) for name, (shape, dtype) in signature["fields"].items()}
        pixels = signature["pixels"] and Pixels(**{name: tuple(x) for name, x in signature["pixels"].items()})
        classes = signature["classes"] and len(signature["classes"])
        return Source(
            row, classes=classes, preprocess=pixels, vocabulary=signature["vocabulary"], encoding=self.encoding
        )


def _is_plain(tree: PyTree) -> bool:
    def is_entry(name: Any, inner: Any) -> bool:
        return isinstance(name, str) and (isinstance(inner, jax.Array | np.ndarray) or _is_plain(inner))

    return type(tree) is dict and all(is_entry(*entry) for entry in tree.items())


def _id_of(client: int | str, data: FederatedData) -> int:
    """Text is a client's name, and a number its index."""
    if not isinstance(client, str):
        return client
    names = data.about.clients or tuple(map(str, range(data.num_clients)))
    if client not in names:
        raise unknown("client", client, names[:50])
    return names.index(client)
