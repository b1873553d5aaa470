"""Supervised data sets of TensorFlow Datasets."""

import os
from typing import Any

import numpy as np

from fedjax_lib.datasets.source import Source, scale_pixels
from fedjax_lib.errors import UsageError


def from_tfds(name: str, directory: str | None = None) -> Source:
    """A supervised set of TensorFlow Datasets, prepared first if need be.

    Args:
        name: Its name, with any config and version, as in "emnist/letters".
        directory: Where it is or will be prepared; by default where TensorFlow Datasets keeps its data.
    """
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(name, data_dir=directory and os.fspath(directory))
        if not builder.is_prepared():
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(file_format="array_record", download_config=config)
        keys = builder.info.supervised_keys
        if keys is None or not all(isinstance(key, str) for key in keys):
            raise UsageError(f"tfds:{name} names no single input and target, so it is not a supervised set.")
        splits = builder.info.splits
        test = next((split for split in ("test", "validation") if split in splits), None)
        if "train" not in splits:
            raise UsageError(f"tfds:{name} has no split named train; it has {', '.join(map(str, splits))}.")
        fields = {"x": keys[0], "y": keys[1]}
        train, held_out = _read(builder, "train", fields), _read(builder, test, fields) if test else None
    except tfds.core.registered.DatasetNotFoundError:
        raise UsageError(f"TensorFlow Datasets has no set named {name!r}. See its catalogue.") from None
    except ImportError as error:
        raise UsageError(
            f"tfds:{name} needs the missing module {error.name!r}. For TensorFlow, install fedjax-lib with its "
            'extra: pip install ".[tensorflow]".'
        ) from None
    features = builder.info.features
    is_bytes = isinstance(features[keys[0]], tfds.features.Image) and train["x"].dtype == np.uint8
    return Source(
        train, held_out, getattr(features[keys[1]], "num_classes", None), preprocess=scale_pixels if is_bytes else None
    )


def _read(builder: Any, split: str, fields: dict[str, str]) -> dict[str, np.ndarray]:
    import tensorflow_datasets as tfds

    is_tfrecord = builder.info.file_format == tfds.core.FileFormat.TFRECORD
    records = list(tfds.as_numpy(builder.as_dataset(split)) if is_tfrecord else builder.as_data_source(split))
    columns = {}
    for field, key in fields.items():
        values = [np.asarray(record[key]) for record in records]
        if len({value.shape for value in values}) != 1 or values[0].dtype.kind not in "biuf":
            raise UsageError(
                f"The feature {key!r} of tfds:{builder.name} is not numbers of one shape. Encode it yourself, "
                "and pass the arrays to datasets.Source."
            )
        columns[field] = np.stack(values)
    return columns
