"""Seconds to read a large table, to partition a large set, and to load MNIST, which it needs."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from fedjax_lib import datasets
from fedjax_lib.datasets.partitions import PARTITIONS

ROWS = 1_000_000
CLIENTS = 100_000


def timed(name, function, *arguments, **options):
    started = time.perf_counter()
    result = function(*arguments, **options)
    print(f"{name}: {time.perf_counter() - started:.1f} s", flush=True)
    return result


def tables(rng):
    frame = pd.DataFrame({f"number {index}": rng.normal(size=ROWS).round(4) for index in range(7)})
    frame["town"] = rng.choice(["Zürich", "Oslo", "Lyon", "Kraków"], ROWS)
    frame["client"] = rng.integers(CLIENTS, size=ROWS)
    frame["label"] = rng.choice(["yes", "no"], ROWS)
    with tempfile.TemporaryDirectory() as folder:
        frame.to_parquet(Path(folder, "table.parquet"))
        frame.to_csv(Path(folder, "plain.csv"), index=False)
        frame.to_csv(Path(folder, "european.csv"), index=False, sep=";", decimal=",", encoding="cp1252")
        for path in sorted(Path(folder).iterdir()):
            timed(f"{path.name}, {path.stat().st_size / 1e6:.0f} MB", datasets.from_path, path, "label", "client")


def partitions(rng):
    fields = {"x": rng.random((ROWS, 4), np.float32), "y": rng.integers(10, size=ROWS), "domain": np.arange(ROWS) % 3}
    source = datasets.Source(fields, classes=10, train_clients=rng.integers(CLIENTS, size=ROWS))
    for name, rule in PARTITIONS.items():
        partition = rule([10] * CLIENTS if name == "given_sizes" else CLIENTS)
        timed(name, datasets.federate, source, partition, validation=0.1, test=0.2)


if __name__ == "__main__":
    datasets.mnist()
    timed("MNIST, again", datasets.mnist)
    tables(np.random.default_rng(0))
    partitions(np.random.default_rng(0))
