"""Data sets by name."""

import gzip
import math
import zlib
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_lib.datasets.files import Publication
from fedjax_lib.datasets.source import Source, scale_pixels
from fedjax_lib.datasets.synthetic import synthetic
from fedjax_lib.datasets.tfds import from_tfds
from fedjax_lib.errors import UsageError, unknown

MNIST = Publication(
    "mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
    {
        "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
)
FASHION_MNIST = Publication(
    "fashion_mnist",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    {
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
)


def digits() -> Source:
    """1,797 handwritten digits of 8x8 pixels, which ship with scikit-learn. A fixed fifth is the test set."""
    # Importing scikit-learn to call `load_digits` would take longer than training on them.
    path = metadata.distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(path), np.int32, delimiter=",")
    x, y = table[:, :-1].reshape(-1, 8, 8, 1).astype(np.float32) / 16, table[:, -1]
    is_test = np.zeros(len(y), bool)
    is_test[np.argsort(y, kind="stable")[::5]] = True
    return Source({"x": x[~is_test], "y": y[~is_test]}, {"x": x[is_test], "y": y[is_test]}, classes=10)


def mnist() -> Source:
    """70,000 handwritten digits of 28x28 pixels (LeCun, Cortes and Burges)."""
    return _mnist_like(MNIST)


def fashion_mnist() -> Source:
    """70,000 pictures of clothes of 28x28 pixels, in 10 classes (Xiao, Rasul and Vollgraf)."""
    return _mnist_like(FASHION_MNIST)


SOURCES: dict[str, Callable[..., Source]] = {
    source.__name__: source for source in (digits, fashion_mnist, mnist, synthetic)
}


def load(name: str, **options: Any) -> Source:
    """The data set of that name. "tfds:NAME" is a supervised set of TensorFlow Datasets."""
    return find_source(name)(**options)


def find_source(name: str) -> Callable[..., Source]:
    if name.startswith("tfds:"):
        return partial(from_tfds, name.removeprefix("tfds:"))
    if name not in SOURCES:
        raise unknown("data set", name, [*SOURCES, "tfds:NAME"])
    return SOURCES[name]


def _mnist_like(publication: Publication) -> Source:
    def part(prefix: str) -> dict[str, np.ndarray]:
        paths = [publication.fetch(f"{prefix}-{kind}-ubyte.gz") for kind in ("images-idx3", "labels-idx1")]
        images, labels = _read_idx(paths[0], dimensions=3), _read_idx(paths[1], dimensions=1)
        if len(images) != len(labels):
            raise UsageError(f"{paths[0]} has {len(images)} images, but {paths[1]} has {len(labels)} labels.")
        return {"x": images[..., None], "y": labels.astype(np.int32)}

    return Source(part("train"), part("t10k"), classes=10, preprocess=scale_pixels)


def _read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An IDX file of bytes: a magic number, the big-endian length of each axis, then the values."""
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        magic, *shape = np.frombuffer(content, ">u4", count=1 + dimensions).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions)
        if magic != 0x800 + dimensions or len(values) != math.prod(shape):
            raise ValueError("its header does not match its contents")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UsageError(f"{path} is not a whole IDX file ({error}). Replace or delete it.") from None
    return values.reshape(shape)
