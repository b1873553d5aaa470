"""The rounds in which a target distils the answers of black boxes, and refines the result on its own examples."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from fedjax_lib.algorithms.distillation._common import classes_and_features
from fedjax_lib.algorithms.splitting.bpda import target_party
from fedjax_lib.algorithms.splitting.bpda.black_boxes import Answers
from fedjax_lib.algorithms.splitting.bpda.probes import Perturbation, discrepancy, in_batches
from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Scalar
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.round.algorithm import Method
from fedjax_lib.core.round.averaging import averaging
from fedjax_lib.core.round.context import Round
from fedjax_lib.core.round.hooks import Setup
from fedjax_lib.core.tasks.task import Task

Ask = Callable[[Round, State, jax.Array], Answers]
"""Queries the sources about some inputs."""


def probing(task: Task, ask: Ask, dat: Perturbation, distillation_rate: Scalar, refinement_rate: Scalar) -> Method:
    """The method whose rounds distil and refine in turn. Its state needs the inputs in `server["public"]`."""
    distilling = target_party.distilling(task, distillation_rate)

    def towards_the_target(model: PyTree, cohort: Cohort, key: jax.Array, public: jax.Array) -> jax.Array:
        target, bounds = target_party.target_examples(cohort.data), (public.min(), public.max())
        rows = min(len(public), cohort.work.batch_size or len(public))

        def move(index: jax.Array, start: jax.Array) -> jax.Array:
            batch = target_party.random_batch(target, cohort.work, derive(key, Purpose.SHUFFLING, index))
            aim, mask = task.infer("features", model, batch), jnp.ones(rows, bool)

            def distance(x: jax.Array) -> jax.Array:
                return discrepancy(task.infer("features", model, {"x": x, "mask": mask}), aim, batch["mask"])

            return dat.minimise(distance, start, bounds)

        return in_batches(move, public, rows)

    def distil(round: Round, state: State) -> State:
        move = partial(towards_the_target, round.method.global_model(state), round.cohort, round.key)
        x = when(state.server["step"] > 0, move, state.server["public"])
        answers = ask(round, state, x)
        state = _train(round.extend(step=distilling.step), state, target_party.answered(x, answers.mean))
        # The replies of such a round are the sources', and not the target's own.
        round.record(queries=answers.count * len(x), replies=answers.count - round.counts["replies"])
        chosen = jax.nn.one_hot(answers.mean.argmax(axis=1), answers.mean.shape[1])
        return state.with_server(label_shares=chosen.mean(axis=0))

    def refine(round: Round, state: State) -> State:
        return _train(round, state, target_party.target_examples(round.cohort.data))

    def play(round: Round, state: State) -> State:
        distils = state.server["step"] % 2 == 0
        return round.when(~distils, refine, round.when(distils, distil, state))

    def no_shares(setup: Setup) -> jax.Array:
        classes, _ = classes_and_features([task], target_party.with_blank_labels(setup.data.sample()))
        return jnp.zeros(classes, float)

    return averaging(task, optimizer=target_party.adam).extend(
        server_state={"step": lambda setup: setup.round, "label_shares": no_shares},
        metrics=("queries",),
        step=target_party.refining(task, refinement_rate).step,
        play=play,
    )


def _train(round: Round, state: State, examples: FederatedData) -> State:
    """One step of the procedure: the cohort's work on `examples`, at the target."""
    inbox, _ = round.train_pooled(state, examples)
    return round.update(state, inbox).with_server(step=state.server["step"] + 1)
