"""What all attacks share: who the attackers are, and how they are placed in a simulation."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from fedjax_lib.attacks.tampering import Collude, Forge, tampering
from fedjax_lib.core.base import checks, trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key
from fedjax_lib.core.data import FederatedData, Split
from fedjax_lib.core.placement.storage import require_plain
from fedjax_lib.core.round.algorithm import Algorithm, Method
from fedjax_lib.core.round.context import Round
from fedjax_lib.core.round.engine import Play
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.datasets.source import Examples
from fedjax_lib.errors import UsageError

Attackers = int | float | Sequence[int]
"""How many clients attack, or what share of them, or their ids."""
Poison = Callable[[Examples, FederatedData, np.random.Generator], Examples]

_CHOICE = 6  # Streams of one seed, after those of the shifts and the drift.
_POISON = 7


@dataclasses.dataclass(frozen=True, eq=False)
class Attack:
    """What a fixed set of hostile clients does. Apply it with `algorithm, data = attack.on(algorithm, data)`.

    Attributes:
        name: For messages.
        attackers: How many clients attack, or what share of them, or their ids.
        seed: Decides who attacks, and what is drawn to poison their examples.
        poison: `(examples, data, rng) ->` the fields that change in the attackers' training examples, as stored.
        forge: `(update, key) -> update`: what an attacker sends in place of its own.
        collude: `(rows, weights, hostile) -> rows`: the same for attackers who see the cohort's updates, one row
            a member. Only the attackers' rows of the result are used.
        scored: `(task, data) -> task`, which adds a score of the attack's success.
        start: The attackers take part in no round before this one, counted from 0.
        stop: Nor from this one on.
    """

    name: str
    attackers: Attackers = 0.2
    seed: int = 0
    poison: Poison | None = None
    forge: Forge | None = None
    collude: Collude | None = None
    scored: Callable[[Task, FederatedData], Task] | None = None
    start: int = 0
    stop: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.attackers, float):
            for number in np.atleast_1d(np.asarray(self.attackers, object)):
                checks.count("attackers", number, at_least=0)
        elif not 0 <= self.attackers < 1:
            raise UsageError(f"attackers must be a share below 1, a count or a list of ids; got {self.attackers}.")
        checks.count("seed", self.seed, at_least=0)
        checks.count("start", self.start, at_least=0)
        if self.stop is not None:
            checks.count("stop", self.stop, at_least=self.start + 1)

    def on(self, algorithm: Algorithm, data: FederatedData) -> tuple[Algorithm, FederatedData]:
        """The method and the federation under this attack. Scores on test or validation data are of honest clients."""
        return self.subvert(algorithm, data), self.corrupt(data)

    def hostile(self, data: FederatedData) -> np.ndarray:
        """For each client, whether it attacks. Empty and held-out clients never do."""
        able = np.flatnonzero(np.asarray(data.train.sizes)[: data.participants])
        chosen = np.asarray(self.attackers)
        if chosen.ndim == 0:
            count = max(1, round(float(chosen) * len(able))) if 0 < chosen < 1 else int(chosen)
            chosen = np.random.default_rng([self.seed, _CHOICE]).permutation(able)[:count]
        if not np.isin(chosen, able).all() or np.isin(able, chosen).all():
            raise UsageError(
                f"attackers must be some, and not all, of the {len(able)} clients that train; got {self.attackers}."
            )
        return np.isin(np.arange(data.num_clients), chosen)

    def corrupt(self, data: FederatedData) -> FederatedData:
        """The data's half of `on`: the attackers' training examples are poisoned, and their others are left out."""
        require_plain(data, "An attack")
        if data.drift is not None:
            raise UsageError("This data already drifts. Apply the attack first, and then the drift.")
        if (note := self._note(data)) in data.about.notes:
            raise UsageError(f"This data is already under {self.name}. Apply the attack to the clean data.")
        hostile = self.hostile(data)
        train = data.train
        if self.poison is not None:
            rows = np.flatnonzero(np.repeat(hostile, train.sizes))
            own = {field: np.asarray(column)[rows] for field, column in train.examples.items()}
            for field, poisoned in self.poison(own, data, np.random.default_rng([self.seed, _POISON])).items():
                column = np.array(train.examples[field])
                column[rows] = poisoned
                train = train.replace(examples={**train.examples, field: column})
        honest = {name: _without(split, hostile) for name, split in data.splits().items() if name != "train"}
        about = dataclasses.replace(data.about, notes=(*data.about.notes, note))
        return data.replace(train=train, about=about, **honest)

    def subvert(self, algorithm: Algorithm, data: FederatedData) -> Algorithm:
        """The method's half of `on`. The result refuses data that has not had the other half."""
        if not isinstance(algorithm, Algorithm):
            raise UsageError(f"algorithm must be one such as algorithms.fedavg(task); got {algorithm!r:.60}.")
        hostile = self.hostile(data)
        note = self._note(data)
        if self.forge is not None or self.collude is not None:
            algorithm = tampering(algorithm, self.name, hostile, self.forge, self.collude)

        def in_its_rounds(play: Play, round: Round, state: State) -> State:
            is_away = (state.round < self.start) | (state.round >= (self.stop or jnp.inf))
            cohort = round.cohort
            return play(round.with_cohort(cohort.only(~(trees.take(hostile, cohort.clients) & is_away))), state)

        def attacked(method: Method) -> Method:
            def prepare(state: State, data: FederatedData, key: Key) -> State:
                if note not in data.about.notes:
                    raise UsageError(
                        f"This method is under {self.name}, and the data is not. Use both results of `on`."
                    )
                return method.prepare(state, data, key)

            def scored_by(task: Task) -> Task:
                return method.scored_by(task) if self.scored is None else self.scored(method.scored_by(task), data)

            has_window = self.start > 0 or self.stop is not None
            around = (*method.around, in_its_rounds) if has_window else method.around
            return method.extend(prepare=prepare, scored_by=scored_by, around=around)

        return algorithm.varied(attacked)

    def _note(self, data: FederatedData) -> str:
        count = self.hostile(data).sum()
        return f"{count} of {data.num_clients} clients attack by {self.name}, and have no test or validation examples."


def _without(split: Split, clients: np.ndarray) -> Split:
    """`split` without the rows of the marked clients. Rows that no client owns stay."""
    rows = np.flatnonzero(~np.append(clients, False)[split.owners])
    return Split.of({field: np.asarray(x)[rows] for field, x in split.examples.items()}, split.sizes * ~clients)
