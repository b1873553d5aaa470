"""Data that changes over rounds, inside the compiled program. Rounds count from 0, as `state.round` does."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Batch
from fedjax_lib.core.data import FederatedData, Periods, Split
from fedjax_lib.datasets import shifts
from fedjax_lib.errors import UsageError

Change = Literal["permute_labels", "flip_labels", "rotate"] | Callable[[FederatedData], FederatedData]

# The fields in which an example keeps the round of its change, and its later form.
_FROM_ROUND = "drift/round"
_LATER = "drift/later/"
_STREAM = 5


def sudden_drift(
    data: FederatedData, change: Change = "permute_labels", start: int = 50, seed: int = 0
) -> FederatedData:
    """From one round on, every example has another form.

    Args:
        data: The federation.
        change: What happens to everyone's examples; in Python also any function of the data, such as a shift.
        start: How many rounds are played before the change.
        seed: Decides everything that is drawn.
    """
    return gradual_drift(data, change, start, 1, seed)


def gradual_drift(
    data: FederatedData, change: Change = "permute_labels", start: int = 25, duration: int = 50, seed: int = 0
) -> FederatedData:
    """Over some rounds, a growing share of the examples takes another form. Both forms are stored.

    Args:
        data: The federation.
        change: What happens to everyone's examples; in Python also any function of the data, such as a shift.
        start: How many rounds are played before the first examples change.
        duration: The rounds over which they change, each example in a random one of them.
        seed: Decides everything that is drawn.
    """
    shifts.require_steady(data)
    checks.count("start", start, at_least=0)
    checks.count("duration", duration)
    checks.count("seed", seed, at_least=0)
    named: dict[str, Any] = {
        "permute_labels": lambda data: shifts.permute_labels(data, 1, seed=seed),
        "flip_labels": lambda data: shifts.flip_labels(data, 1),
        "rotate": lambda data: shifts.rotate(data, 1),
    }
    if not callable(change):
        checks.choice("change", change, named)
    later = (change if callable(change) else named[change])(data)
    rng = np.random.default_rng([seed, _STREAM])

    def with_both_forms(name: str, split: Split) -> Split:
        now = split.examples
        then = later.split(name).examples
        if any(np.shape(then.get(field, 0)) != np.shape(column) for field, column in now.items()):
            raise UsageError("change must keep the examples' fields, shapes and order.")
        changed = {_LATER + field: then[field] for field in now if not np.array_equal(now[field], then[field])}
        rounds = start + rng.integers(duration, size=len(next(iter(now.values()))), dtype=np.int32)
        return split.replace(examples={**now, **changed, _FROM_ROUND: rounds})

    return data.replace(
        drift=_in_its_form, **{name: with_both_forms(name, each) for name, each in data.splits().items()}
    )


def arriving_classes(data: FederatedData, tasks: int = 5, every: int = 10) -> FederatedData:
    """Classes arrive in tasks, in the order of their labels.

    A client trains only on its examples of the current task, and is scored on all classes so far.

    Args:
        data: The federation.
        tasks: The number of tasks, among which the classes are divided evenly.
        every: The rounds of a task. The last task has no end.
    """
    shifts.require_steady(data)
    checks.count("tasks", tasks)
    checks.count("every", every)
    if tasks > (classes := shifts.count_classes(data)):
        raise UsageError(f"tasks must be at most the {classes} classes; got {tasks}.")

    def task_of(split: Split) -> np.ndarray:
        return np.asarray(split.examples["y"], np.int32) * tasks // classes

    train = data.train
    owned = train.owners >= 0  # The server's examples stay at the end.
    slots = np.where(owned, train.owners * tasks + task_of(train), data.num_clients * tasks)
    order = np.argsort(slots, kind="stable")
    sizes = np.bincount(slots[owned], minlength=data.num_clients * tasks)
    bounds = np.pad(sizes.reshape(-1, tasks).cumsum(axis=1), ((0, 0), (1, 0))).astype(np.int32)
    examples = {field: np.asarray(column)[order] for field, column in train.examples.items()}
    train = train.replace(examples=examples, periods=Periods(bounds, every, np.zeros((), np.int32)))
    return data.replace(train=train, drift=_if_arrived).map_splits(
        lambda split: split.replace(examples={**split.examples, _FROM_ROUND: task_of(split) * every})
    )


def _in_its_form(batch: Batch, round_index: jax.Array) -> Batch:
    changed = batch[_FROM_ROUND] <= round_index
    batch = dict(batch)
    for field in [field for field in batch if field.startswith(_LATER)]:
        later = batch.pop(field)
        name = field.removeprefix(_LATER)
        batch[name] = jnp.where(changed.reshape(-1, *[1] * (later.ndim - 1)), later, batch[name])
    return {field: column for field, column in batch.items() if field != _FROM_ROUND}


def _if_arrived(batch: Batch, round_index: jax.Array) -> Batch:
    arrived = batch["mask"] & (batch[_FROM_ROUND] <= round_index)
    return {**{field: column for field, column in batch.items() if field != _FROM_ROUND}, "mask": arrived}
