"""Named sets of handwritten characters, beyond MNIST's digits."""

import dataclasses
import io
import string
from typing import Literal

import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.datasets.files import File, Publication, blaming_damage
from fedjax_lib.datasets.named.images import read_idx_pair
from fedjax_lib.datasets.records import Categories
from fedjax_lib.datasets.source import Examples, Pixels, Source
from fedjax_lib.errors import UsageError

EMNIST = Publication(
    "emnist",
    "https://biometrics.nist.gov/cs_links/EMNIST/",
    {"gzip.zip": "fb9bb67e33772a9cc0b895e4ecf36d2cf35be8b709693c3564cea2a019fcda8e"},
    "gzip.zip",
)
FEMNIST = Publication(
    "femnist",
    "https://storage.googleapis.com/tff-datasets-public/",
    {
        "fed_emnist.tar.bz2": "fe1ed5a502cea3a952eb105920bff8cffb32836b5173cb18a57a32c3606f3ea0",
        "fed_emnist_digitsonly.tar.bz2": "55333deb8546765427c385710ca5e7301e16f4ed8b60c1dc5ae224b42bd5b14b",
    },
)
OMNIGLOT = Publication(
    "omniglot",
    "https://github.com/brendenlake/omniglot/raw/master/python/",
    {
        "images_background.zip": "ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640",
        "images_evaluation.zip": "1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee",
    },
)
_ALL = string.digits + string.ascii_uppercase + string.ascii_lowercase
_MERGED = string.digits + string.ascii_uppercase + "abdefghnqrt"  # The other small letters look like their capitals.
_EMNIST_CLASSES = {
    "balanced": _MERGED,
    "byclass": _ALL,
    "bymerge": _MERGED,
    "letters": string.ascii_lowercase,
    "digits": string.digits,
    "mnist": string.digits,
}
_OMNIGLOT_PICTURE = r"(?P<alphabet>[^/]+)/(?P<character>character\d+)/\d+_(?P<drawer>\d+)\.png"


def emnist(
    split: Literal["balanced", "byclass", "bymerge", "letters", "digits", "mnist"] = "balanced",
    standardise: bool = False,
) -> Source:
    """Handwritten digits and letters of 28x28 pixels (Cohen et al.), turned upright: the files hold them transposed.

    Args:
        split: "byclass" has 62 classes. "bymerge" and "balanced" have 47, and "letters" 26, numbered from 0.
        standardise: Gives the pixels mean 0 and deviation 1 over the training set, in place of the range 0 to 1.
    """
    checks.choice("split", split, _EMNIST_CLASSES)
    names = tuple(_EMNIST_CLASSES[split])

    def part(use: str) -> Examples:
        kinds = ("images-idx3", "labels-idx1")
        images, labels = EMNIST.read(*(f"gzip/emnist-{split}-{use}-{kind}-ubyte.gz" for kind in kinds))
        examples = read_idx_pair(images, labels)
        y = examples["y"] - (split == "letters")
        _require_classes(labels, y, len(names))
        return {"x": np.ascontiguousarray(examples["x"].swapaxes(1, 2)), "y": y}

    train = part("train")
    return Source(train, part("test"), len(names), preprocess=Pixels.of(train["x"], standardise), class_names=names)


def femnist(digits_only: bool = False, standardise: bool = False) -> Source:
    """749,068 characters of 28x28 pixels in 62 classes, a client for each of 3,400 writers (Caldas et al.).

    It is TensorFlow Federated's edition, with its test examples of each writer. The ink is dark on white.

    Args:
        digits_only: Takes the edition of ten classes, by 3,383 writers.
        standardise: Gives the pixels mean 0 and deviation 1 over the training set, in place of the range 0 to 1.
    """
    import h5py

    stem = "fed_emnist_digitsonly" if digits_only else "fed_emnist"
    names = tuple(string.digits if digits_only else _ALL)

    def part(file: File) -> tuple[Examples, np.ndarray]:
        with blaming_damage(file.path), h5py.File(io.BytesIO(file.content)) as opened:
            writers = dict(opened["examples"])
            # The pixels are bytes that were divided by 255.
            x = np.concatenate([np.rint(255 * own["pixels"][()]).astype(np.uint8) for own in writers.values()])
            labels = [own["label"][()].ravel() for own in writers.values()]
            y = np.concatenate(labels).astype(np.int32)
            _require_classes(file, y, len(names))
            return {"x": x.reshape(len(y), 28, 28, 1), "y": y}, np.repeat(list(writers), list(map(len, labels)))

    files = dataclasses.replace(FEMNIST, archive=f"{stem}.tar.bz2").read(f"{stem}_train.h5", f"{stem}_test.h5")
    (train, training_writers), (test, test_writers) = map(part, files)
    writers = Categories.of(np.concatenate([training_writers, test_writers]))
    train_clients, test_clients = np.split(writers.codes, [len(training_writers)])
    preprocess = Pixels.of(train["x"], standardise)
    return Source(
        train, test, len(names), train_clients, test_clients, preprocess, class_names=names, client_names=writers.names
    )


def omniglot(label: Literal["character", "alphabet"] = "character", size: int = 28) -> Source:
    """1,623 characters of 50 alphabets, each by 20 drawers (Lake et al.), a client for each drawer's number.

    The background and evaluation sets share no class, so they are pooled, and there is no test set. The ink is dark
    on white. A partition can go by "alphabet".

    Args:
        label: What to predict.
        size: The side to which the pictures of 105 pixels are resized.
    """
    from fedjax_lib.datasets.readers.images import read_images

    checks.choice("label", label, ("character", "alphabet"))
    checks.count("size", size)
    found = [
        member
        for folder in ("images_background", "images_evaluation")
        for member in dataclasses.replace(OMNIGLOT, archive=f"{folder}.zip").find(f"{folder}/{_OMNIGLOT_PICTURE}")
    ]
    x = read_images(((str(file.path), file.content) for _, file in found), len(found), (size, size, 1)).pixels
    alphabets = Categories.of([match["alphabet"] for match, _ in found])
    characters = Categories.of([f"{match['alphabet']}/{match['character']}" for match, _ in found])
    drawers = Categories.of([match["drawer"] for match, _ in found])
    target = characters if label == "character" else alphabets
    return Source(
        train={"x": x, "y": target.codes},
        classes=len(target.names),
        train_clients=drawers.codes,
        preprocess=Pixels(),
        class_names=target.names,
        client_names=drawers.names,
        attributes={"alphabet": alphabets.codes},
    )


def _require_classes(file: File, labels: np.ndarray, classes: int) -> None:
    if ((labels < 0) | (labels >= classes)).any():
        raise UsageError(f"{file.path} has labels outside its {classes} classes. Is it the published file?")
