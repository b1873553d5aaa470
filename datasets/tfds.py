"""Supervised data sets of TensorFlow Datasets. One that is prepared is read without TensorFlow."""

import dataclasses
import importlib.util
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedjax_lib.datasets.declared import Declared
from fedjax_lib.datasets.encoding import encode
from fedjax_lib.datasets.files import blaming_damage
from fedjax_lib.datasets.readers.arrays import Part, read_parts
from fedjax_lib.datasets.readers.roles import Roles
from fedjax_lib.datasets.records import Categories, Records, require_size
from fedjax_lib.datasets.source import Source
from fedjax_lib.errors import UsageError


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
        roles = Roles(shape=shape, declared=Declared.of(ranges, categories))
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


def _read(builder: Any, name: str, roles: Roles) -> Records:
    import tensorflow_datasets as tfds

    info, (inputs, target) = builder.info, builder.info.supervised_keys[:2]
    if "train" not in info.splits or not isinstance(target, str):
        raise UsageError(f"{name} needs a split named train and one target; it has {', '.join(map(str, info.splits))}.")
    classes = getattr(info.features[target], "names", None)
    splits = {"train": list(_examples(builder, "train", name))}
    for split in ("test", "validation"):
        held_out = list(_examples(builder, split, name)) if split in info.splits and len(splits) == 1 else []
        if held_out and not (classes and held_out[0][target] < 0):  # A competition's test set has the label -1.
            splits[split] = held_out
    notes = [f"The split {str(split)!r} is not used." for split in info.splits if split not in splits]

    def field(examples: list[Any], key: Any) -> list[Any]:
        if not isinstance(key, str):
            pairs = key.items() if isinstance(key, Mapping) else zip(key, key, strict=True)
            keys = dict(pairs)
            return [{column: _plain(example[own]) for column, own in keys.items()} for example in examples]
        return [_plain(example[key]) for example in examples]

    parts = [Part(f"{name} ({split})", field(each, inputs), field(each, target)) for split, each in splits.items()]
    if isinstance(parts[0].x[0], dict):
        records = _as_table(parts, target, classes, roles.declared)
    elif isinstance(info.features[inputs], tfds.features.Image):
        parts = [part._replace(x=_of_one_shape(part, roles.shape)) for part in parts]
        records = read_parts(parts[:1], parts[1:], Roles(declared=roles.declared), classes)
    else:
        records = read_parts(parts[:1], parts[1:], roles, classes)
    return dataclasses.replace(records, notes=[*notes, *records.notes])


def _examples(builder: Any, split: str, name: str) -> Iterator[Any]:
    about = builder.info.splits[split]
    require_size(f"{name} ({split})", about.num_bytes, "Pass memory maps to datasets.from_flat.")
    if builder.info.file_format.value != "tfrecord":
        yield from builder.as_data_source(split)
        return
    # TensorFlow Datasets reads this format only through TensorFlow. A record is its length, and its bytes,
    # each followed by a checksum of four bytes.
    for path in about.filepaths:
        with blaming_damage(path), path.open("rb") as file:
            while header := file.read(12):
                length = struct.unpack("<Q4x", header)[0] if len(header) == 12 else -1
                if length < 0 or len(record := file.read(length + 4)) != length + 4:
                    raise EOFError("it is cut off")
                yield builder.info.features.deserialize_example_np(record[:length])


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    value = value.item() if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 else value
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else value


def _of_one_shape(part: Part, shape: Sequence[int] | None) -> Any:
    if shape is None and len({image.shape for image in part.x}) == 1:
        return np.stack(part.x)
    from PIL import Image

    from fedjax_lib.datasets.readers.images import read_images

    def open_image(index: int) -> Any:
        pixels = part.x[index]
        return f"Image {index} of {part.name}", Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)

    return read_images(len(part.x), open_image, shape)


def _as_table(parts: list[Part], target: str, classes: Any, declared: Declared) -> Records:
    import pyarrow as pa

    from fedjax_lib.datasets.readers.sheet import Sheet
    from fedjax_lib.datasets.readers.table import read_table

    sheets = [Sheet.of(part.name, pa.Table.from_pylist(part.x).append_column(target, [part.y])) for part in parts]
    roles = Roles(target, kind="classification" if classes else "auto", declared=declared)
    records = read_table(sheets[:1], sheets[1:], roles, None)
    if classes:
        labels = np.concatenate([part.y for part in parts]).astype(np.int32)
        return dataclasses.replace(records, target=Categories(labels, tuple(classes)))
    return records
