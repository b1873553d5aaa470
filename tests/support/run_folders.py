"""Run folders made by hand, so that reports are tested without training."""

import json

import numpy as np
import tomli_w

from fedjax_lib.experiment.results import Run


def scores(accuracy, has_global=True):
    """Each score lies at a known distance from the accuracy."""
    return {
        **({"global_accuracy": accuracy, "global_loss": 1 - accuracy} if has_global else {}),
        "personal_accuracy_mean": accuracy - 0.02,
        "personal_accuracy_worst_tenth": accuracy - 0.1,
    }


def make_run(path, curve, *, seed=0, status="finished", split="test", has_global=True, cost=100, each=None, **files):
    """A round for each accuracy in `curve`, which is not scored where that is None.

    `each` adds metrics, as numbers or functions of the round. `config`, `summary` and `clients` add to those files.
    """
    path.mkdir(parents=True)
    config = {"seed": seed, "algorithm": {"name": "fedavg"}, "data": {"name": "digits"}, "evaluation": {"split": split}}
    (path / "config.toml").write_text(tomli_w.dumps(config | files.get("config", {})), "utf-8")
    rows = [
        {"round": round_, "bytes_down": 3 * cost, "bytes_up": cost, "replies": 4, "train_loss": 1 / round_}
        | ({} if accuracy is None else scores(accuracy, has_global))
        | {name: value(round_) if callable(value) else value for name, value in (each or {}).items()}
        for round_, accuracy in enumerate(curve, 1)
    ]
    clock = [{"round": row["round"], "seconds": 2 + row["round"] / 10} for row in rows[-1:]]
    for name, lines in (("metrics.jsonl", rows), ("clock.jsonl", clock)):
        (path / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    if status != "interrupted":
        last = next((accuracy for accuracy in reversed(curve) if accuracy is not None), 0.0)
        summary = {"status": status, "rounds": len(rows), "clients": 4, "train_examples": 40}
        (path / "summary.json").write_text(
            json.dumps(summary | {split: scores(last, has_global)} | files.get("summary", {}))
        )
        clients = {
            "ids": [0, 1, 2, 3],
            "names": None,
            "examples": [10, 20, 10, 0],
            "labels": ["cat", "dog"],
            "label_counts": [[10, 0], [5, 15], [5, 5], [0, 0]],
            split: {"accuracy": [*np.add(last, [0.04, -0.1, 0]), None]},
        }
        (path / "clients.json").write_text(json.dumps(clients | files.get("clients", {})))
    return Run(path)
