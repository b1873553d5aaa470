"""The stations that produce blocks: their election by stake, and their verdicts on the stations' models."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.core.placement.map_clients import Results, map_clients
from fedjax_lib.secure.stakes import FIRST_COINS, Proposal, Signers

_EXAMPLES_A_TWIN = 32


class ChainState(fj.Record):
    """What a compiled round knows of the ledger.

    Attributes:
        secret: What the stations' signing keys are derived from.
        stakes: Each station's coins.
        producers: Those who judge the next round, in their order of election.
        turn: The number of rounds that have counted.
    """

    secret: jax.Array
    stakes: jax.Array
    producers: jax.Array
    turn: jax.Array


class Judged(fj.Record):
    """The last round that counted, as the host needs it for its block.

    Attributes:
        round: Its number, from 1.
        models: Each station's model.
        examples: The examples behind each; 0 for a station that had none.
        producers: Who judged them.
        verdicts: For each producer, whether it accepts each model.
    """

    round: jax.Array
    models: fj.PyTree
    examples: jax.Array
    producers: jax.Array
    verdicts: jax.Array

    @property
    def accepted(self) -> jax.Array:
        return 2 * self.verdicts.sum(axis=0) > len(self.producers)


@dataclasses.dataclass(frozen=True)
class Producers:
    """The rules by which `count` of the `stations` are elected, and judge. `digital_twin` explains the settings."""

    stations: int
    count: int
    votes: Sequence[int]
    tolerance: fj.Scalar | None
    margin: fj.Scalar

    def __post_init__(self) -> None:
        checks.count("producers", self.count)
        if self.count > self.stations:
            raise fj.UsageError(f"producers must be at most the {self.stations} stations; got {self.count}.")
        if len(self.votes) not in (0, self.stations) or not set(self.votes) <= set(range(self.stations)):
            raise fj.UsageError(
                f"votes must name a station from 0 to {self.stations - 1} for each station; got {list(self.votes)}."
            )
        if self.tolerance is not None:
            checks.number("tolerance", self.tolerance, at_least=0)
        checks.number("margin", self.margin, at_least=0)

    @property
    def ballots(self) -> list[int]:
        return [int(vote) for vote in self.votes] or list(range(self.stations))

    def start(self, key: fj.Key, data: fj.FederatedData) -> ChainState:
        """The first coins go by the examples of the twins that each station starts with."""
        twins = jnp.arange(data.participants)
        hosted = jax.ops.segment_sum(data.train.size_of(twins), twins % self.stations, self.stations).cumsum()
        coins = jnp.round(FIRST_COINS * trees.safe_divide(hosted, hosted[-1])).astype(jnp.int32)
        stakes = jnp.diff(coins, prepend=0)
        return ChainState(jax.random.bits(key, (8,), jnp.uint32), stakes, self.elect(stakes), jnp.zeros((), jnp.int32))

    def elect(self, stakes: jax.Array) -> jax.Array:
        """The candidates with the most coins behind them. A tie goes to the lowest id."""
        return jax.lax.top_k(jax.ops.segment_sum(stakes, jnp.array(self.ballots), self.stations), self.count)[1]

    def reward(self, chain: ChainState, accepted: jax.Array) -> ChainState:
        """Pay a coin for each accepted model, and hold an election once every producer has had its turn."""
        stakes = chain.stakes + accepted
        turn = chain.turn + 1
        producers = jnp.where(turn % self.count == 0, self.elect(stakes), chain.producers)
        return chain.replace(stakes=stakes, producers=producers, turn=turn)

    def verdicts(
        self, task: fj.Task, models: fj.PyTree, previous: fj.PyTree, state: fj.State, cohort: fj.Cohort
    ) -> jax.Array:
        """For each producer, whether each of `models` is no worse than allowed, beside the `previous` global one."""
        if self.tolerance is None:
            return jnp.ones((self.count, self.stations), bool)
        producers = state.server["chain"].producers
        homes = cohort.clients % self.stations
        candidates = jax.tree.map(lambda one, rows: jnp.concatenate([one[None], rows]), previous, models)
        sums, counts = _losses(task, jax.lax.stop_gradient(candidates), jnp.isin(homes, producers), state, cohort)
        sound = jnp.isfinite(sums[:, 0])  # A twin with broken examples must not fail every model.
        counted = sound & (homes == producers[:, None])
        sums, counts = (jnp.sum(jnp.where(counted[..., None], each, 0), axis=1) for each in (sums, counts))
        losses = trees.safe_divide(sums, counts)
        return losses[:, 1:] <= self.tolerance * losses[:, :1] + self.margin

    def block(self, task: fj.Task, state: fj.State, previous: str | None) -> str:
        """The ledger's line for the round that `state` has just played, or else its first line."""
        chain, judged = jax.device_get((state.server["chain"], state.server["judged"]))
        signers = Signers(np.asarray(chain.secret, "<u4").tobytes(), self.stations)
        model = task.layout.join(state.params, state.model_state)
        stakes = chain.stakes.tolist()
        if previous is None:
            return signers.open(model, stakes, self.count, self.ballots)
        if judged.round != int(state.round):  # The round did not count.
            return signers.extend(previous, int(chain.producers[chain.turn % self.count]), [], model, stakes)
        proposals = [
            Proposal(
                station,
                int(judged.examples[station]),
                jax.tree.map(lambda rows, station=station: rows[station], judged.models),
                judged.producers[judged.verdicts[:, station]].tolist(),
            )
            for station in np.flatnonzero(judged.examples).tolist()
        ]
        return signers.extend(previous, int(judged.producers[(chain.turn - 1) % self.count]), proposals, model, stakes)


def _losses(
    task: fj.Task, models: fj.PyTree, chosen: jax.Array, state: fj.State, cohort: fj.Cohort
) -> tuple[jax.Array, jax.Array]:
    """For each `chosen` twin, every model's summed loss on a sample of its examples, and the sums of their weights."""
    name = "validation" if cohort.data.validation and cohort.data.validation.largest else "train"
    split = cohort.data.split(name)
    key = cohort.server_key(state.round)
    positions = jnp.arange(max(1, min(_EXAMPLES_A_TWIN, split.largest)), dtype=jnp.int32)

    def visit(twin: jax.Array, state: fj.State, data: fj.FederatedData, chunked: bool) -> Results:
        split = data.split(name)
        own_key = fj.derive(key, fj.Purpose.EVALUATION, twin)
        real = positions < (size := split.size_of(twin))
        rows = data.first_row(split, twin) + fj.permute(own_key, jnp.where(real, positions, 0), size)
        batch = data.batch(split, rows, real)
        losses, weights = jax.lax.map(lambda model: task.scores(model, batch, own_key)["loss"], state.params)
        return Results(stacked=(jnp.sum(losses * weights, axis=1), weights.sum(axis=1)))

    costs = chosen * jnp.sign(split.size_of(cohort.clients))
    homes = cohort.data.homes(cohort.clients)
    held = fj.State(models, None, {}, {}, state.round, {})
    return map_clients(visit, cohort.clients, costs, homes, held, cohort.data, cohort.execution).stacked
