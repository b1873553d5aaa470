"""FedDF. Lin et al., Ensemble Distillation for Robust Model Fusion in Federated Learning, arXiv 2006.07242."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal, Unpack, get_args

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks
from fedjax_lib.algorithms.distillation._common import output_shape, shares_of
from fedjax_lib.algorithms.distillation.feddf import server_data, teachers
from fedjax_lib.algorithms.distillation.feddf.server_data import Pool
from fedjax_lib.algorithms.distillation.feddf.students import Distillation, Stopping
from fedjax_lib.algorithms.distillation.feddf.targets import Targets
from fedjax_lib.algorithms.distillation.feddf.teachers import DropWorst
from fedjax_lib.core.transforms.quantised_weights import uploading_rounded

_STEPS_WITH_VALIDATION = 10_000
_STEPS_WITHOUT = 100


@fj.tunable("learning_rate", "distillation_rate")
def feddf(
    task: fj.Tasks,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    pool: Pool = None,
    validation: Mapping[str, fj.PyTree] | None = None,
    distillation_steps: int | None = None,
    distillation_rate: fj.Scalar = 1e-3,
    distillation_batch_size: int = 128,
    distillation_clip_norm: fj.Scalar | None = 5.0,
    temperature: fj.Scalar = 1.0,
    validate_every: int = 100,
    patience: int = 1000,
    average_competes: bool = False,
    ensemble: Literal["logits", "probabilities"] = "logits",
    teacher_weighting: Literal["uniform", "accuracy"] = "uniform",
    drop_worst: DropWorst = "off",
    augment_pool: bool = False,
    assignment: Sequence[int] = (),
    weighting: fj.Weighting = "examples",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """The server distils the ensemble of the returned models, of any architectures, into their average.

        v <- sum_S p_k w_k                                       for each architecture
        repeat, on a batch x of the pool:
            target = softmax(mean_S logits(w_k, x))              over all architectures
            v <- an Adam step on KL(target || softmax(logits(v, x)))
        w <- the v of best validation accuracy

    A client of a `quantised` task uploads only the codes of its weights. The metrics count the "teachers" and the
    "distillation_steps".

    Travels: the model of the client's architecture down; its change up.
    Clients keep: nothing.
    Server holds: a model for each architecture, an unlabelled pool, labelled validation examples, and the round's
        models one by one.
    Departures: the defaults are those of the authors' code, where teachers run in inference mode and students in
        training mode. Our additions: an architecture that nobody returned starts from its previous model, and it runs
        without validation examples too.

    Args:
        task: One task, or a list of them, one an architecture.
        pool: The unlabelled inputs: "validation" for those of the validation examples, "noise", or a data set's
            name; in Python also `{"x": x}`, stored as the data is, or a generator `(key, rows) -> x`. By default
            "validation", for which a command sets a tenth of the examples aside. Without any, this is FedAvg.
        validation: The server's labelled examples; by default the data's validation split, whose scores are
            then optimistic. Without any, the last step's model is kept.
        distillation_steps: The most steps in a round; at 0 this is FedAvg. By default 10,000, or 100 if there are no
            validation examples to stop them early.
        distillation_rate: The step size of the server's Adam, which falls to 0 along a cosine in each round.
        distillation_batch_size: Inputs a step.
        distillation_clip_norm: The largest norm of a student's gradient.
        temperature: Divides the logits of teachers and students. The loss is multiplied by its square.
        validate_every: Steps between checkpoints.
        patience: Steps without a better checkpoint after which a student stops.
        average_competes: Counts the starting average as a checkpoint.
        ensemble: What is averaged over the teachers.
        teacher_weighting: Teachers count equally, or by their validation "accuracy".
        drop_worst: "chance" leaves out of the average and the ensemble each model whose validation accuracy is below
            1.2 times chance. If none is, "outliers" also drops those 1.5 deviations below the mean, both taken
            without the best. If all are dropped the model stays as it is.
        augment_pool: Applies the task's augmentation to the pool. The teachers then run at every step, where
            otherwise they see the pool once a round.
        assignment: The index of each client's architecture. A short list repeats; by default they take turns.
    """
    tasks = fj.as_tasks(task)
    server_data.check_pool(pool)
    checks.count("distillation_steps", 0 if distillation_steps is None else distillation_steps, at_least=0)
    checks.number("distillation_rate", distillation_rate, at_least=0)
    checks.count("distillation_batch_size", distillation_batch_size)
    if distillation_clip_norm is not None:
        checks.number("distillation_clip_norm", distillation_clip_norm, above=0)
    checks.number("temperature", temperature, above=0)
    checks.count("validate_every", validate_every)
    checks.count("patience", patience)
    checks.choice("ensemble", ensemble, ("logits", "probabilities"))
    checks.choice("teacher_weighting", teacher_weighting, ("uniform", "accuracy"))
    checks.choice("drop_worst", drop_worst, get_args(DropWorst))
    if augment_pool and tasks[0].augment is None:
        raise fj.UsageError("augment_pool is set, but the task has no augmentation. Give it one, or leave that out.")
    scores_teachers = drop_worst != "off" or teacher_weighting == "accuracy"
    augment = tasks[0].augment if augment_pool else None
    targets = Targets(pool, distillation_batch_size, augment, ensemble, temperature)

    def method_of(task: fj.Task) -> fj.Method:
        task.require("predict")
        base = uploading_rounded(fj.averaging(task, learning_rate, weighting=weighting, **options))
        base = base.extend(
            channel=base.channel.keeping(), metrics=("teachers", "distillation_steps"), prepare=add_examples
        )
        if len(tasks) > 1:
            return base.extend(play=lambda round, state: round.joined(fuse(round.exchanges(state))))
        return base.extend(server_update=lambda state, inbox: fuse([fj.Group(base, state, inbox)])[0])

    def choose_teachers(groups: Sequence[fj.Group]) -> tuple[Sequence[fj.Group], jax.Array]:
        """The groups without their dropped replies, and each member's weight as a teacher."""
        kept = jnp.stack([group.inbox.usable for group in groups]).any(axis=0)
        if not scores_teachers:
            return groups, kept
        scores = teachers.accuracies(groups, groups[0].state.server["validation"])
        classes = output_shape(tasks, groups[0].inbox.cohort.data.sample())[-1]
        kept = teachers.good_enough(drop_worst, scores, kept, classes)
        groups = [group._replace(inbox=group.inbox.only(kept)) for group in groups]
        return groups, kept * scores if teacher_weighting == "accuracy" else kept

    def fuse(groups: Sequence[fj.Group]) -> list[fj.State]:
        groups, weights = choose_teachers(groups)
        states = [group.updated() for group in groups]
        cohort = groups[0].inbox.cohort
        models = [state.model for state in states]
        examples = states[0].server["validation"]
        usual_steps = _STEPS_WITHOUT if examples is None else _STEPS_WITH_VALIDATION
        steps = usual_steps if distillation_steps is None else distillation_steps
        taken = jnp.zeros(())
        if steps and (pool is not None or examples is not None):
            distillation = Distillation(tasks, steps, distillation_rate, distillation_clip_norm, temperature)
            batch_key, key = jax.random.split(cohort.server_key(states[0].round))
            batch_at = targets.for_round(groups, shares_of(weights), steps, batch_key)
            if examples is None:
                models, taken = distillation.run(models, batch_at, key, weights.any())
            else:
                score = partial(server_data.accuracy, examples=examples, data=cohort.data)
                stopping = Stopping(score, validate_every, patience, average_competes)
                models, taken = distillation.run_validated(models, batch_at, key, weights.any(), stopping)
        metrics = {**states[0].metrics, "teachers": jnp.sum(weights > 0), "distillation_steps": taken}
        return [state.with_model(model).replace(metrics=metrics) for state, model in zip(states, models, strict=True)]

    def add_examples(state: fj.State, data: fj.FederatedData, key: fj.Key) -> fj.State:
        output_shape(tasks, data.sample())
        held = server_data.validation_examples(validation, data)
        if scores_teachers and held is None:
            raise fj.UsageError(
                "drop_worst and teacher_weighting need validation examples. Give some (partition.validation=0.1)."
            )
        inputs = None if distillation_steps == 0 else server_data.pool_examples(pool, held, data)
        return state.with_server(**server_data.placed({"pool": inputs, "validation": held}, data))

    return fj.mixed("feddf", [method_of(task) for task in tasks], assignment)
