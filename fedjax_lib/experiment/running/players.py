"""What plays the rounds: of one experiment alone, or of several together in one compiled program."""

import collections
import dataclasses
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent import futures
from functools import partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.compiling import Program
from fedjax_lib.core.base.platforms import on_accelerator
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.evaluation.evaluate import Scoring, compile_meanwhile, score
from fedjax_lib.core.exchange.cohort import make_cohort
from fedjax_lib.core.placement.devices import replicate
from fedjax_lib.core.placement.memory import require_room_to_run
from fedjax_lib.core.round.algorithm import NOT_TRACEABLE
from fedjax_lib.core.simulation.program import History, Plan, first_rounds, play_rounds
from fedjax_lib.experiment.building.assemble import LONGEST_CALL, Experiment, Scores, cohort_options
from fedjax_lib.experiment.building.hyperparameters import Reals, reals_of, traced_reals, with_reals, without_reals
from fedjax_lib.experiment.building.methods import build_algorithm
from fedjax_lib.experiment.config.schema import Config


class Player(Protocol):
    """Holds the states of some experiments. Each list has one entry an experiment."""

    def compile(self) -> None: ...

    def play(self, rounds: Sequence[int]) -> list[History]: ...

    def evaluate(self, split: str, clients: int | None = None) -> list[Scores]: ...

    def state(self, index: int) -> State: ...


class Alone:
    """Plays any one experiment."""

    def __init__(self, experiment: Experiment, state: State) -> None:
        self._experiment, self._state = experiment, state

    def compile(self) -> None:
        """The rounds and the evaluation side by side."""
        experiment, keys = self._experiment, self._experiment.config.evaluation
        scoring, meanwhile = Scoring.of(keys.split or "test", keys.clients, experiment.config.metrics.extras()), []
        if experiment.data.storage != "host" and jax.process_count() == 1:
            meanwhile = [compile_meanwhile(experiment.algorithm, scoring, self._state, experiment.data, experiment.key)]
        self.play([0])
        futures.wait(meanwhile)

    def play(self, rounds: Sequence[int]) -> list[History]:
        self._state, history = self._experiment.play(self._state, *rounds)
        return [history]

    def evaluate(self, split: str, clients: int | None = None) -> list[Scores]:
        return [self._experiment.evaluate(self._state, split, clients)]

    def state(self, index: int) -> State:
        return self._state


class _Member(NamedTuple):
    """What tells one experiment from its relatives. `federation` is an index into their stacked data."""

    reals: Reals
    key: jax.Array
    training_key: jax.Array
    federation: jax.Array


class Together:
    """Plays relatives in one compiled program: in turn on a CPU, and side by side on an accelerator.

    Each is told its own number of rounds, so one that has ended, or that resumes from another round, disturbs none.
    """

    def __init__(self, experiments: Sequence[Experiment], states: Sequence[State]) -> None:
        self._first = first = experiments[0]
        reals = [reals_of(each.config) for each in experiments]
        # What a run alone takes as an argument is one here too, so that both round alike.
        traced = traced_reals(first.config, first.source, first.plain_data)
        varied = [name for name in reals[0] if name in traced or len({each[name] for each in reals}) > 1]
        federations = {id(each.data): each.data for each in experiments}
        members = _Member(
            {name: np.array([each[name] for each in reals]) for name in varied},
            jnp.stack([each.key for each in experiments]),
            jnp.stack([each.training_key for each in experiments]),
            np.array([list(federations).index(id(each.data)) for each in experiments], np.int32),  # type: ignore[arg-type]
        )
        self._bounds = {pick: _largest_clients(list(federations.values()), pick) for pick in (min, max)}
        data = jax.tree.map(lambda *leaves: np.stack(leaves), *map(self._bounded, federations.values()))
        placed = jax.device_put((_stack(*states), members, data))
        self._states, self._members, self._data = replicate(placed, first.execution)
        compiled = partial(Program, mesh=first.execution.mesh, deterministic=first.config.execution.deterministic)
        self._play_all = compiled(partial(self._for_each, self._play_one), donate_argnums=0)
        self._score_all = compiled(self._score_each, static_argnums=0)

    def is_faithful(self) -> bool:
        """Whether each experiment gets the arithmetic that it would get alone.

        A setting may refuse to be traced, and the size of the largest client, which differs by seed, may shape a batch.
        """
        evaluation = self._first.config.evaluation
        scoring = self._scoring(evaluation.split or "test", evaluation.clients)

        def programs(data: FederatedData) -> list[str]:
            playing = self._play_all.lower(
                self._states, self._members, data, self._counts([0] * len(self._members.key))
            )
            return [playing.as_text(), self._score_all.lower(scoring, self._states, self._members, data).as_text()]

        try:
            widest = programs(self._data)
            return self._bounds[min] == self._bounds[max] or widest == programs(self._bounded(self._data, min))
        except NOT_TRACEABLE:  # A true fault shows again when they are played alone.
            return False

    def compile(self) -> None:
        arguments = self._states, self._members, self._data, self._counts([0] * len(self._members.key))
        require_room_to_run(self._play_all, arguments, self._first.execution.mesh)

    def play(self, rounds: Sequence[int]) -> list[History]:
        self._states, histories = self._play_all(self._states, self._members, self._data, self._counts(rounds))
        return list(map(first_rounds, _unstack(histories, len(rounds)), rounds))

    def evaluate(self, split: str, clients: int | None = None) -> list[Scores]:
        scores = self._score_all(self._scoring(split, clients), self._states, self._members, self._data)
        return _unstack(scores, len(self._members.key))

    def state(self, index: int) -> State:
        return _take(self._states, index)

    def _for_each(
        self, function: Callable[..., PyTree], states: State, members: _Member, data: FederatedData, *others: PyTree
    ) -> PyTree:
        def one(inputs: tuple[Any, ...]) -> PyTree:
            state, member, *rest = inputs
            config, shared = with_reals(self._first.config, member.reals), len(data.train.offsets) == 1
            algorithm = build_algorithm(config, self._first.source, self._first.plain_data)
            own = jax.tree.map(lambda stacked: stacked[0 if shared else member.federation], data)
            return function(dataclasses.replace(self._first, algorithm=algorithm, data=own), state, member, *rest)

        return (jax.vmap(one) if side_by_side() else partial(jax.lax.map, one))((states, members, *others))

    def _play_one(self, experiment: Experiment, state: State, member: _Member, rounds: jax.Array) -> PyTree:
        (sampler, places), data, options = experiment.drawing, experiment.data, cohort_options(experiment.config)
        cohort = make_cohort(data, np.arange(places) % data.participants, key=member.training_key, **options)
        return play_rounds(experiment.algorithm, Plan(sampler, LONGEST_CALL, None, Scoring()), state, cohort, rounds)

    def _score_each(self, scoring: Scoring, states: State, members: _Member, data: FederatedData) -> Scores:
        def score_one(experiment: Experiment, state: State, member: _Member) -> Scores:
            return score(experiment.algorithm, scoring, self._first.execution, state, experiment.data, member.key)

        return self._for_each(score_one, states, members, data)

    def _scoring(self, split: str, clients: int | None) -> Scoring:
        return Scoring.of(split, clients, self._first.config.metrics.extras())

    def _bounded(self, data: FederatedData, pick: Any = max) -> FederatedData:
        return data.replace(**{name: data.split(name).replace(largest=n) for name, n in self._bounds[pick].items()})

    @staticmethod
    def _counts(rounds: Sequence[int]) -> np.ndarray:
        return np.array(rounds, np.int32)


def side_by_side() -> bool:
    """A CPU is fastest with one experiment's weights in its cache."""
    return on_accelerator()


def kinship(config: Config) -> str:
    """Configs that agree in this differ only in the seed and in real-valued settings of the method."""
    seed = config.seed if config.attack.name != "none" else 0  # A method is built around its attackers.
    blank = without_reals(config).model_copy(update={"seed": seed})
    return json.dumps(blank.model_dump(serialize_as_any=True), default=str)


def can_share(experiment: Experiment) -> bool:
    """Whether it is free of host work between its rounds, and of data that lies in a way of its own."""
    return not experiment.algorithm.stages and experiment.data.storage == "replicated"


def players_for(
    experiments: Sequence[Experiment], states: Sequence[State], exact: bool = False
) -> Iterator[tuple[list[int], Player]]:
    """The fewest players that serve for some relatives, each with the indices of those that it plays."""
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for index, (experiment, state) in enumerate(zip(experiments, states, strict=True)):
        data = experiment.data if exact else experiment.data.map_splits(lambda split: split.replace(largest=0))
        leaves, structure = jax.tree.flatten((state, data))
        shapes = structure, tuple(map(np.shape, leaves)), kinship(experiment.config)
        alike[shapes if can_share(experiment) else index].append(index)
    for indices in alike.values():
        group = [experiments[index] for index in indices], [states[index] for index in indices]
        if len(indices) > 1 and (together := Together(*group)).is_faithful():
            yield indices, together
        elif len(indices) > 1 and not exact:
            yield from (([indices[i] for i in inner], player) for inner, player in players_for(*group, exact=True))
        else:
            yield from (([index], Alone(experiments[index], states[index])) for index in indices)


def _largest_clients(federations: Sequence[FederatedData], pick: Any) -> dict[str, int]:
    return {name: pick(data.split(name).largest for data in federations) for name in federations[0].splits()}


def _stack(*states: State) -> State:
    return jax.tree.map(lambda *leaves: np.stack(jax.device_get(leaves)), *states)


def _unstack(tree: PyTree, count: int) -> list[PyTree]:
    leaves, structure = jax.tree.flatten(jax.device_get(tree))
    return [jax.tree.unflatten(structure, [leaf[index] for leaf in leaves]) for index in range(count)]


_take = jax.jit(trees.take)
