"""Federated data: from your own arrays, or from a named set and a partition."""

from fedjax_lib.datasets.arrays import from_clients, from_flat
from fedjax_lib.datasets.federate import federate
from fedjax_lib.datasets.partitions import PARTITIONS, Partition, dirichlet, iid, natural, shards
from fedjax_lib.datasets.source import Source
from fedjax_lib.datasets.sources import SOURCES, digits, fashion_mnist, load, mnist
from fedjax_lib.datasets.synthetic import synthetic

__all__ = [
    "PARTITIONS",
    "SOURCES",
    "Partition",
    "Source",
    "digits",
    "dirichlet",
    "fashion_mnist",
    "federate",
    "from_clients",
    "from_flat",
    "iid",
    "load",
    "mnist",
    "natural",
    "shards",
    "synthetic",
]
