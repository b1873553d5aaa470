"""Supervised data sets of TensorFlow Datasets. One that is prepared is read without TensorFlow."""

import dataclasses
import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedjax_lib.datasets.declared import Declared
from fedjax_lib.datasets.encoding import encode
from fedjax_lib.datasets.files import blaming_damage
from fedjax_lib.datasets.readers.arrays import Part, read_parts
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.records import Categories, Records, require_size
from fedjax_lib.datasets.source import Source
from fedjax_lib.errors import UsageError

if TYPE_CHECKING:
    from tensorflow_datasets.core import DatasetBuilder
    from tensorflow_datasets.core.splits import SplitInfo

Example = Mapping[str, Any]


def from_tfds(
    name: str,
    directory: str | None = None,
    shape: Sequence[int] | None = None,
    *,
    ranges: dict[str, Any] | None = None,
    categories: dict[str, Any] | None = None,
) -> Source:
    """A supervised set of TensorFlow Datasets, prepared first if need be.

    Args:
        name: Its name, with any config and version, as in "emnist/letters".
        directory: Where it is or will be prepared; by default where TensorFlow Datasets keeps its data.
        shape: The height and width to which images are resized.
        ranges: For a set of your own under privacy: the lowest and highest value of each column of numbers.
        categories: Likewise all the values of each column of names.
    """
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(name, data_dir=directory and os.path.expanduser(directory))  # noqa: PTH111
        if builder.info.supervised_keys is None:
            raise UsageError(f"tfds:{name} names no input and target, so it is not a supervised set.")
        if not builder.is_prepared():
            file_format = "array_record" if importlib.util.find_spec("array_record") else "parquet"
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(file_format=file_format, download_config=config)
        roles = Roles(shape=shape, declared=Declared.of(ranges, categories), reader=1)
        records = _read(tfds.builder_from_directory(builder.data_dir), f"tfds:{name}", roles)
        if records.undeclared is not None:
            undeclared = None if _is_published(builder.name) else records.undeclared._replace(takes_public=False)
            records = dataclasses.replace(records, undeclared=undeclared)
        return encode(records)
    except tfds.core.registered.DatasetNotFoundError:
        raise UsageError(f"TensorFlow Datasets has no set named {name!r}. See its catalogue.") from None
    except ImportError as error:
        raise UsageError(
            f"Preparing tfds:{name} needs {error.name or 'a module'}, which is missing. For TensorFlow, install the "
            'extra: pip install "fedjax-lib[tensorflow]", or ".[tensorflow]" in a clone.'
        ) from None
    except (tfds.download.DownloadError, OSError) as error:
        raise UsageError(f"Could not prepare tfds:{name}: {str(error)[:300]}") from None


def _is_published(name: str) -> bool:
    """Whether it is in the library's catalogue, so that its values are public knowledge."""
    import tensorflow_datasets as tfds

    try:
        return tfds.builder_cls(name).__module__.startswith("tensorflow_datasets.")
    except tfds.core.registered.DatasetNotFoundError:
        return False


def _read(builder: "DatasetBuilder", name: str, roles: Roles) -> Records:
    import tensorflow_datasets as tfds

    info = builder.info
    inputs, target = builder.info.supervised_keys[:2]
    if "train" not in info.splits or not isinstance(target, str):
        raise UsageError(f"{name} needs a split named train and one target; it has {', '.join(map(str, info.splits))}.")
    classes = getattr(info.features[target], "names", None)
    is_image = isinstance(inputs, str) and isinstance(info.features[inputs], tfds.features.Image)
    # Without OpenCV, the library takes a palette's indices for pixels, and refuses 16 bits. Floats are its own coding.
    is_file = is_image and info.features[inputs].np_dtype != np.float32
    decoders = {inputs: tfds.decode.SkipDecoding()} if is_file else None
    splits = {"train": list(_examples(builder, "train", name, decoders))}
    for split in ("test", "validation"):
        held_out = list(_examples(builder, split, name, decoders)) if split in info.splits and len(splits) == 1 else []
        if held_out and not (classes and held_out[0][target] < 0):  # A competition's test set has the label -1.
            splits[split] = held_out
    notes = [f"The split {str(split)!r} is not used." for split in info.splits if split not in splits]

    def field(examples: list[Example], key: str | Sequence[str] | Mapping[str, str]) -> list[object]:
        if not isinstance(key, str):
            pairs = key.items() if isinstance(key, Mapping) else zip(key, key, strict=True)
            keys = dict(pairs)
            return [{column: _plain(example[own]) for column, own in keys.items()} for example in examples]
        return [example[key] if key in (decoders or ()) else _plain(example[key]) for example in examples]

    parts = [Part(f"{name} ({split})", field(each, inputs), field(each, target)) for split, each in splits.items()]
    if isinstance(parts[0].x[0], dict):
        records = _as_table(parts, target, classes, roles.declared)
    elif is_image:
        from fedjax_lib.datasets.readers.image_inputs import read_pictures

        records = read_pictures(parts[:1], parts[1:], roles, classes)
    else:
        records = read_parts(parts[:1], parts[1:], roles, classes)
    return dataclasses.replace(records, notes=[*notes, *records.notes])


def _examples(
    builder: "DatasetBuilder", split: str, name: str, decoders: Mapping[str, object] | None
) -> Iterator[Example]:
    about = builder.info.splits[split]
    require_size(f"{name} ({split})", about.num_bytes, "Pass memory maps to datasets.from_flat.")
    if builder.info.file_format.value == "tfrecord":
        for record in _tfrecords(about):
            yield builder.info.features.deserialize_example_np(record, decoders=decoders)
    else:
        with blaming_damage(builder.data_path, RuntimeError):
            yield from builder.as_data_source(split, decoders=decoders)


def _tfrecords(split: "SplitInfo") -> Iterator[bytes]:
    """TensorFlow Datasets reads this format only through TensorFlow."""
    from tfrecord_slow.reader import TfrecordReader

    for path, length in zip(split.filepaths, split.shard_lengths, strict=True):
        # A checksum's mask is added modulo 2^32.
        with blaming_damage(path, RuntimeError), path.open("rb") as file, np.errstate(over="ignore"):
            records = [bytes(record) for record in TfrecordReader(file, check_integrity=True)]
            if len(records) != length:
                raise EOFError(f"it has {len(records):,} of {length:,} records")
        yield from records


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    value = value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value


def _as_table(parts: list[Part], target: str, classes: Sequence[str] | None, declared: Declared) -> Records:
    import pyarrow as pa

    from fedjax_lib.datasets.readers.sheet import Sheet
    from fedjax_lib.datasets.readers.table import read_table

    sheets = [Sheet.of(part.name, pa.Table.from_pylist(part.x).append_column(target, [part.y])) for part in parts]
    roles = Roles(target, kind="classification" if classes else "auto", declared=declared, reader=1)
    records = read_table(sheets[:1], sheets[1:], roles, None)
    if classes:
        labels = np.concatenate([part.y for part in parts]).astype(np.int32)
        return dataclasses.replace(records, target=Categories(labels, tuple(classes)))
    return records
