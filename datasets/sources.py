"""Data sets by name."""

from collections.abc import Callable
from functools import cache, partial

from fedjax_lib.core.base import checks
from fedjax_lib.datasets.named.handwriting import emnist, femnist, omniglot
from fedjax_lib.datasets.named.images import cifar10, cifar100, digits, fashion_mnist, medmnist, mnist, mnist_writers
from fedjax_lib.datasets.named.photographs import cinic10, tiny_imagenet
from fedjax_lib.datasets.named.sequences import har, sentiment, shakespeare
from fedjax_lib.datasets.named.synthetic import synthetic
from fedjax_lib.datasets.named.tables import adult, bike_sharing, nsl_kdd
from fedjax_lib.datasets.own import from_path
from fedjax_lib.datasets.parties import from_parties
from fedjax_lib.datasets.source import Source
from fedjax_lib.datasets.tfds import from_tfds
from fedjax_lib.datasets.tff import from_tff
from fedjax_lib.errors import unknown

SOURCES: dict[str, Callable[..., Source]] = {
    "adult": adult,
    "bike_sharing": bike_sharing,
    "cifar10": cifar10,
    "cifar100": cifar100,
    "cinic10": cinic10,
    "digits": digits,
    "emnist": emnist,
    "fashion_mnist": fashion_mnist,
    "femnist": femnist,
    "file": from_path,
    "har": har,
    "medmnist": medmnist,
    "mnist": mnist,
    "mnist_writers": mnist_writers,
    "nsl_kdd": nsl_kdd,
    "omniglot": omniglot,
    "parties": from_parties,
    "sentiment": sentiment,
    "shakespeare": shakespeare,
    "synthetic": synthetic,
    "tff": from_tff,
    "tiny_imagenet": tiny_imagenet,
}


def load(name: str, **options: object) -> Source:
    """The data set of that name. "tfds:NAME" is a supervised set of TensorFlow Datasets."""
    return find_source(name)(**options)


def check_name(argument: str, name: str, *others: str) -> None:
    """Refuse a name that is neither one of `others` nor that of a data set which `load` needs no settings for."""
    if not name.startswith("tfds:"):
        checks.choice(argument, name, (*others, *SOURCES.keys() - {"file", "parties", "tff"}))


@cache
def find_source(name: str) -> Callable[..., Source]:
    if name.startswith("tfds:"):
        return partial(from_tfds, name.removeprefix("tfds:"))
    if name not in SOURCES:
        raise unknown("data set", name, [*SOURCES, "tfds:NAME"])
    return SOURCES[name]
