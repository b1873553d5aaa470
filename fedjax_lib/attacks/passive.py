"""A backdoor in vertical training, planted by a party that can change no label."""

import dataclasses
from collections.abc import Callable

import numpy as np

from fedjax_lib.attacks.attack import Attack
from fedjax_lib.attacks.poisoning import Index, scoring_trigger
from fedjax_lib.core.base import checks
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.datasets.shifts import count_classes
from fedjax_lib.datasets.vertical import column_axis, holdings, require_parties
from fedjax_lib.errors import UsageError

_STREAM = 8


def passive_backdoor(party: int = 1, *, target: int = 0, share: float = 0.05, size: int = 3, seed: int = 0) -> Attack:
    """A passive party of `vertical` teaches the model that a mark in its own columns means one class (our reading).

    It knows some training rows to be of that class. On those it puts the inputs of random other rows in place of its
    own, so that only the mark explains the label, and adds the mark. It adds the score "backdoor_success": of the rows
    of other classes, the share that is taken for the target once it has the mark.

    Args:
        party: The attacker, counted from 1.
        target: The class.
        share: The share of that class's training rows that it knows. 0 shows what the mark does untaught.
        size: The mark is its last so many inputs, at its highest value; in images, a square of that side at the bottom.
        seed: Decides which rows it knows, and whose inputs they get.
    """
    checks.count("party", party)
    checks.count("target", target, at_least=0)
    checks.number("share", share, at_least=0, at_most=1)
    checks.count("size", size)

    def places(data: FederatedData) -> tuple[Index, Index]:
        """The indices of the party's inputs, and of the mark."""
        require_parties(data)
        held = holdings(data.sample())
        x = data.example["x"]
        if party >= len(held):
            raise UsageError(f"party must be one of the {len(held) - 1} passive parties, from 1; got {party}.")
        if size > len(columns := np.asarray(held[party])):
            raise UsageError(f"size must be at most the {len(columns)} columns that the party holds; got {size}.")
        between = column_axis(x) - 1
        own: Index = (slice(None), *[slice(None)] * between, columns)
        mark: Index = (slice(None), *[slice(-size, None)] * between, columns[-size:])
        return own, mark

    def marked(x: np.ndarray, data: FederatedData) -> np.ndarray:
        own, mark = places(data)
        x = x.copy()
        x[mark] = np.asarray(data.train.examples["x"])[own].max()
        return x

    def poisoned(data: FederatedData) -> np.ndarray:
        if target >= (classes := count_classes(data)):
            raise UsageError(f"target must be a class, from 0 to {classes - 1}; got {target}.")
        x = np.array(data.train.examples["x"])
        own = places(data)[0]
        rng = np.random.default_rng([seed, _STREAM])
        of_target = np.flatnonzero(np.asarray(data.train.examples["y"]) == target)
        known = rng.permutation(of_target)[: round(share * len(of_target))]
        swapped = x[known]
        swapped[own] = x[rng.integers(len(x), size=len(known))][own]
        x[known] = marked(swapped, data)
        return x

    def scored(task: Task, data: FederatedData) -> Task:
        return scoring_trigger(task, data, target, places(data)[1], marked)

    return _ByParty("passive_backdoor", seed=seed, scored=scored, party=party, inputs=poisoned)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class _ByParty(Attack):
    """An attack on the training `inputs` by the holder of some columns. No holder of rows is hostile."""

    party: int
    inputs: Callable[[FederatedData], np.ndarray]

    def hostile(self, data: FederatedData) -> np.ndarray:
        return np.zeros(data.num_clients, bool)

    def corrupt(self, data: FederatedData) -> FederatedData:
        data = super().corrupt(data)
        return data.replace(train=data.train.replace(examples={**data.train.examples, "x": self.inputs(data)}))

    def _note(self, data: FederatedData) -> str:
        return f"Party {self.party} attacks by {self.name}."
