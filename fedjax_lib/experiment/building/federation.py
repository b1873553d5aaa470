"""The federation that a config describes."""

import dataclasses
import math
import weakref

import numpy as np

from fedjax_lib import datasets
from fedjax_lib.core.data import FederatedData
from fedjax_lib.datasets.labels import Labels, read_labels
from fedjax_lib.datasets.undeclared import Undeclared
from fedjax_lib.errors import UsageError
from fedjax_lib.experiment.building.factories import blaming, build
from fedjax_lib.experiment.building.reencoding import reencoded
from fedjax_lib.experiment.config.schema import Config
from fedjax_lib.experiment.config.validation import suit

_USUAL_TEST_SHARE = 0.2
_DIVIDING = {"seed", "data", "partition", "shift", "attack", "drift"}
_COUNTED_CLASSES = Undeclared(
    categories=["label"], takes_public=False, reader="datasets.from_arrays, in place of the ready federation,"
)


class Federations:
    """Builds federations. Configs that agree on their data share one, for as long as it is in use."""

    def __init__(self) -> None:
        self._sources: dict[str, datasets.Source] = {}
        self._built = weakref.WeakValueDictionary[str, FederatedData]()

    def of(self, config: Config, encoding: datasets.Encoding | None = None) -> tuple[datasets.Source, FederatedData]:
        """Load, divide and shift the data. The defaults of `config` that depend on the data are filled in.

        A warm start gives the `encoding` that its weights were trained with.
        """
        if (name := config.data.model_dump_json() + str(config.task.infer) + repr(encoding)) not in self._sources:
            self._sources = {name: reencoded(_as_source(config, build(config, "data")), encoding)}
        source = self._sources[name]
        suit(config, source)
        if (keys := config.partition).test is None:
            strangers = keys.name == "natural" and source.test_clients is not None and source.test_clients.max() < 0
            keys.test = _USUAL_TEST_SHARE if source.test is None or strangers else 0.0
        name += config.model_dump_json(include=_DIVIDING, serialize_as_any=True)
        if (data := self._built.get(name)) is None:
            data = self._built[name] = _divided(config, source)
        return source, data


def build_federation(config: Config) -> tuple[datasets.Source, FederatedData]:
    return Federations().of(config)


def _as_source(config: Config, made: object) -> datasets.Source:
    """A user's factory may return a ready federation, whose clients are then the natural ones."""
    if isinstance(made, FederatedData) and made.validation is None:
        train = made.train
        test = made.test
        names = made.about.clients
        labels = [split.examples["y"] for split in made.splits().values() if "y" in split.examples]
        classes = 1 + max(int(y.max()) for y in labels) if labels and labels[0].dtype.kind in "iub" else None
        examples, owners = (None, None) if test is None else (test.examples, test.owners)
        source = datasets.Source(
            train.examples, examples, classes, train.owners, owners, made.preprocess, client_names=names
        )
        is_counted = classes is not None and classes != len(made.about.classes or ())
        made = dataclasses.replace(source, undeclared=_COUNTED_CLASSES if is_counted else made.about.undeclared)
        made = _with_inferred_task(made) if config.task.infer else made
    if not isinstance(made, datasets.Source):
        raise UsageError(
            f"data.name={config.data.name} must return a Source, as datasets.from_arrays does, or a federation "
            f"without validation data, which partition.validation sets aside; got {made!r:.60}."
        )
    return made


def _with_inferred_task(source: datasets.Source) -> datasets.Source:
    """A ready federation's one-hot labels, several labels, masks or tokens, told as `datasets.from_arrays` does."""
    splits = [source.train, *([] if source.test is None else [source.test])]
    if not all(math.prod(np.shape(split.get("y", 0))[1:]) > 1 for split in splits):
        return source
    y = np.concatenate([split["y"] for split in splits])
    x = np.concatenate([split["x"] for split in splits]) if "x" in source.train else None
    notes = list[str]()
    if (labels := read_labels(x, y, "auto", notes)) is not None:
        parts = np.split(labels.codes, [source.size])
        train, *test = ({**split, "y": own} for split, own in zip(splits, parts, strict=False))
        source = dataclasses.replace(
            source,
            train=train,
            test=next(iter(test), None),
            classes=len(labels.names),
            class_names=labels.names,
            notes=tuple(notes),
            undeclared=_COUNTED_CLASSES,
        )
    if isinstance(labels, Labels):
        vocabulary = len(labels.names) if labels.is_next_token else None
        # Next tokens without padding must not get the usual 0 for it.
        ignore = -1 if labels.is_next_token and labels.ignore is None else labels.ignore
        source = dataclasses.replace(source, ignore=ignore, is_multilabel=labels.is_multilabel, vocabulary=vocabulary)
    return source


def _divided(config: Config, source: datasets.Source) -> FederatedData:
    keys = config.partition
    partition = build(config, "partition")
    # A new config's encoding is checked with its method, and a stored run goes on as it began.
    source = dataclasses.replace(source, undeclared=None)
    with blaming(config, "partition"):
        shares = {"validation": keys.validation, "test": keys.test or 0.0, "held_out": keys.held_out}
        seed = config.seed if keys.split_seed is None else keys.split_seed
        data = datasets.federate(source, partition, seed=seed, **shares)
        data = data if keys.parties is None else datasets.by_columns(data, keys.parties)
    data = _shifted(config, data)
    if (attack := build(config, "attack")) is not None:
        with blaming(config, "attack"):
            data = attack.corrupt(data)
    return build(config, "drift", data)


def _shifted(config: Config, data: FederatedData) -> FederatedData:
    keys = config.shift
    seed = config.seed
    shifts = {
        "rotate": lambda data: datasets.rotate(data, keys.groups, None if keys.rotate is True else keys.rotate),
        "noise": lambda data: datasets.add_noise(data, keys.noise, seed=seed),
        "permute_labels": lambda data: datasets.permute_labels(data, keys.groups, seed=seed),
        "flip_labels": lambda data: datasets.flip_labels(data, keys.groups),
        "label_noise": lambda data: datasets.label_noise(data, keys.label_noise, seed=seed),
    }
    for name, shift in shifts.items():
        try:
            data = shift(data) if getattr(keys, name) else data
        except UsageError as error:
            raise UsageError(f"shift.{name}: {error}") from None
    return data
