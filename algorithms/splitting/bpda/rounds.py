"""The rounds in which a target distils the answers of black boxes, and refines the result on its own examples."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from fedjax_lib.algorithms.distillation._common import classes_and_features
from fedjax_lib.algorithms.splitting.bpda import target_party
from fedjax_lib.algorithms.splitting.bpda.probes import Perturbation, discrepancy, in_batches
from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Scalar
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.server_side import settle
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.round.averaging import averaging
from fedjax_lib.core.round.method import Method, Setup
from fedjax_lib.core.tasks.task import Task

Ask = Callable[[State, Cohort, jax.Array], Inbox]
"""Queries the sources about some inputs. The mean of their answers is the inbox's `combined.auxiliary`."""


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

    def distil(method: Method, cohort: Cohort, sources: PyTree, state: State) -> State:
        move = partial(towards_the_target, method.global_model(state), cohort, cohort.server_key(state.round))
        x = when(state.server["step"] > 0, move, state.server["public"])
        asked = ask(state.replace(clients=sources), cohort, x)
        answers = asked.combined.auxiliary
        proposed, own = _train(method.extend(step=distilling.step), state, cohort, target_party.answered(x, answers))
        shares = jax.nn.one_hot(answers.argmax(axis=1), answers.shape[1]).mean(axis=0)
        counts = {"steps": own.counts["steps"], "queries": asked.counts["replies"] * len(x)}
        asked = asked.replace(combined=own.combined, counts=asked.counts | counts)
        return settle(state, proposed.with_server(label_shares=shares), own, asked)

    def refine(method: Method, cohort: Cohort, state: State) -> State:
        return settle(state, *_train(method, state, cohort, target_party.target_examples(cohort.data)))

    def play(method: Method, state: State, cohort: Cohort) -> State:
        distils, sources = state.server["step"] % 2 == 0, state.clients  # The target has no row in their table.
        state = when(distils, partial(distil, method, cohort, sources), state.replace(clients={}))
        return when(~distils, partial(refine, method, cohort), state).replace(clients=sources)

    def no_shares(setup: Setup) -> jax.Array:
        classes, _ = classes_and_features([task], target_party.with_blank_labels(setup.data.sample()))
        return jnp.zeros(classes, float)

    return averaging(task, optimizer=target_party.adam).extend(
        server_state={"step": lambda setup: setup.round, "label_shares": no_shares},
        metrics=("queries",),
        step=target_party.refining(task, refinement_rate).step,
        play=play,
    )


def _train(method: Method, state: State, cohort: Cohort, examples: FederatedData) -> tuple[State, Inbox]:
    """One step of the procedure: the cohort's work on `examples`. It happens at the target, so nothing travels."""
    inbox, nothing = method.exchange(state, cohort.pooled(state.round).replace(data=examples)), ByteCount.of(0, 0)
    inbox = inbox.replace(counts=inbox.counts | {"bytes_down": nothing, "bytes_up": nothing, "queries": 0})
    return method.server_update(state, inbox).with_server(step=state.server["step"] + 1), inbox
