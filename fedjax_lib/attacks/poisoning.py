"""Attacks that train on poisoned examples, and may boost the resulting update."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.attacks.attack import Attack, Attackers, Poison
from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.types import Batch, PyTree, Scalar
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.tasks.task import Task, Weighted
from fedjax_lib.datasets.shifts import count_classes
from fedjax_lib.datasets.source import Examples
from fedjax_lib.errors import UsageError

Target = Literal["reverse", "random"] | int
Boost = Scalar | Literal["exact"]
Index = tuple[slice | np.ndarray, ...]


def label_flip(
    attackers: Attackers = 0.2, *, target: Target = "reverse", source: int | None = None, seed: int = 0
) -> Attack:
    """Attackers train on wrong labels, and otherwise follow the method.

    Args:
        attackers: How many clients attack, or what share of them, or their ids.
        target: What a label `y` becomes: its "reverse", `classes - 1 - y`; a "random" class, drawn once; or one class.
        source: The only class whose labels change. By default all do.
        seed: Decides who attacks, and the random labels.
    """
    return Attack("label_flip", attackers, seed, poison=_relabelling(target, source))


def model_replacement(
    attackers: Attackers = 0.2,
    *,
    boost: Boost = "exact",
    target: Target = "random",
    source: int | None = None,
    start: int = 0,
    stop: int | None = None,
    seed: int = 0,
) -> Attack:
    """Attackers train on wrong labels, and scale their update up to survive the mean (arXiv 1807.00459).

    Args:
        attackers: How many clients attack, or what share of them, or their ids.
        boost: The factor. "exact" is one over the attackers' share of the round's weight, so that a server step of 1
            replaces the global model by theirs. Ditto's code uses the cohort's size.
        target: What a label `y` becomes: its "reverse", `classes - 1 - y`; a "random" class, drawn once; or one class.
        source: The only class whose labels change. By default all do.
        start: The attackers take part in no round before this one, counted from 0.
        stop: Nor from this one on.
        seed: Decides who attacks, and the random labels.
    """
    poison = _relabelling(target, source)
    return _boosted(Attack("model_replacement", attackers, seed, poison, start=start, stop=stop), boost)


def backdoor(
    attackers: Attackers = 0.2,
    *,
    target: int = 0,
    share: float = 0.3,
    size: int = 3,
    boost: Boost = 1.0,
    start: int = 0,
    stop: int | None = None,
    seed: int = 0,
) -> Attack:
    """Attackers teach the model that a bright patch in an image's corner means one class (arXiv 1807.00459).

    It adds the score "backdoor_success": of the images of other classes, the share that is taken for the target once
    it has the patch.

    Args:
        attackers: How many clients attack, or what share of them, or their ids.
        target: The class.
        share: The share of their examples that gets the patch and that label.
        size: The side of the patch, which is at the bottom right.
        boost: What they multiply their update by, or "exact" as in `model_replacement`.
        start: The attackers take part in no round before this one, counted from 0.
        stop: Nor from this one on.
        seed: Decides who attacks, and which examples get the patch.
    """
    checks.count("target", target, at_least=0)
    checks.number("share", share, above=0, at_most=1)
    checks.count("size", size)
    corner = np.s_[:, -size:, -size:]

    def with_patch(images: np.ndarray, data: FederatedData) -> np.ndarray:
        if images.ndim not in (3, 4) or min(images.shape[1:3]) <= size:
            raise UsageError(
                f'size is {size}, and a backdoor needs images with longer sides in the field "x"; the examples have '
                f"shape {images.shape[1:]}. For other data use label_flip."
            )
        patched = images.copy()
        patched[corner] = np.asarray(data.train.examples["x"]).max()
        return patched

    def poison(examples: Examples, data: FederatedData, rng: np.random.Generator) -> Examples:
        _require_class("target", target, count_classes(data))
        images = examples["x"].copy()
        labels = examples["y"]
        chosen = rng.permutation(len(labels)) < round(share * len(labels))
        images[chosen] = with_patch(images[chosen], data)
        return {"x": images, "y": np.where(chosen, target, labels)}

    def scored(task: Task, data: FederatedData) -> Task:
        return scoring_trigger(task, data, target, corner, with_patch)

    return _boosted(Attack("backdoor", attackers, seed, poison, scored=scored, start=start, stop=stop), boost)


def scoring_trigger(
    task: Task, data: FederatedData, target: int, place: Index, with_patch: Callable[..., np.ndarray]
) -> Task:
    """`task` with the score "backdoor_success", for the patch that `with_patch(x, data)` puts at `x[place]`."""
    task.require("metrics")
    example = data.replace(example={**data.example, "x": with_patch(np.asarray(data.example.get("x", 0)), data)})

    def metrics(model: PyTree, batch: Batch) -> dict[str, PyTree]:
        # Batches are already preprocessed, so the patch comes from an example that is too.
        images = jnp.asarray(batch["x"]).at[place].set(example.sample()["x"][place].astype(batch["x"].dtype))
        triggered = {**batch, "x": images, "y": jnp.full_like(batch["y"], target)}
        assert task.metrics is not None
        clean = task.metrics(model, batch)
        fooled = task.metrics(model, triggered)
        if "accuracy" not in fooled:
            raise UsageError(f'A backdoor is scored by the task\'s metric "accuracy"; it has only {list(fooled)}.')
        hits, weights = fooled["accuracy"] if isinstance(fooled["accuracy"], Weighted) else (fooled["accuracy"], 1)
        return {**clean, "backdoor_success": Weighted(hits, weights * (batch["y"] != target))}

    return dataclasses.replace(task, metrics=metrics)


def _relabelling(target: Target, source: int | None) -> Poison:
    if isinstance(target, str):
        checks.choice("target", target, ("reverse", "random"))
    else:
        checks.count("target", target, at_least=0)
    if source is not None:
        checks.count("source", source, at_least=0)
    if source == target:
        raise UsageError(f"source and target are both {source}, so no label would change. Choose two classes.")

    def poison(examples: Examples, data: FederatedData, rng: np.random.Generator) -> Examples:
        classes = count_classes(data)
        labels = examples["y"]
        _require_class("source", source, classes)
        _require_class("target", target, classes)
        named: dict[Target, np.ndarray] = {
            "reverse": classes - 1 - labels,
            "random": rng.integers(classes, size=len(labels)),
        }
        return {"y": np.where(source is None or labels == source, named.get(target, target), labels)}

    return poison


def _require_class(name: str, label: Target | None, classes: int) -> None:
    if not isinstance(label, str | None) and label >= classes:
        raise UsageError(f"{name} must be a class, from 0 to {classes - 1}; got {label}.")


def _boosted(attack: Attack, boost: Boost) -> Attack:
    if isinstance(boost, str):
        checks.choice("boost", boost, ["exact"])
        return dataclasses.replace(attack, collude=_outweigh)
    checks.number("boost", boost, above=0)
    if checks.is_exactly(boost, 1):
        return attack
    return dataclasses.replace(attack, forge=lambda update, key: trees.scale(update, boost))


def _outweigh(rows: PyTree, weights: jax.Array, hostile: jax.Array) -> PyTree:
    return trees.scale(rows, trees.safe_divide(weights.sum(), jnp.sum(weights, where=hostile)))
