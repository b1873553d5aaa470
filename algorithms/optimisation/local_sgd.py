"""Local SGD. Lin et al., Don't Use Large Mini-Batches, Use Local SGD, arXiv 1808.07217."""

import dataclasses
from collections.abc import Sequence
from typing import Unpack

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib.core.step.optimizers import warm_up_and_decay


@fj.tunable("learning_rate")
def local_sgd(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    warmup_steps: int = 0,
    decay_steps: Sequence[int] = (),
    decay_factor: fj.Scalar = 0.1,
    redeal: bool | None = None,
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Data-centre training: workers share one training set, and average their models after every `H` steps.

    A round is one such period. `H` is the cohort's steps, or those that its epochs take on the largest client. At
    `H = 1` this is mini-batch SGD on all the workers' batches together.

    Travels: the model down; its change up.
    Clients keep: their optimiser's state, such as momentum.
    Server holds: the model and the count of steps.
    Departures: a worker's momentum is neither averaged nor reset, as in the authors' code. In the paper every worker
        takes part in every round.

    Args:
        learning_rate: The workers' step size: a number, or a schedule over steps.
        warmup_steps: The step size rises linearly over this many steps.
        decay_steps: From each of these steps on, the step size is multiplied by `decay_factor`.
        decay_factor: See `decay_steps`.
        redeal: Shuffles all examples and deals them out again every epoch, so the partition decides only the shares'
            sizes. Without it, workers keep their own examples, as federated clients must. It is on by default,
            except under differential privacy.
        momentum: Momentum of the workers' SGD. It lasts from round to round.
    """

    is_private = any(transform.privacy for transform in options.get("uplink", ()))
    if redeal and is_private:
        raise fj.UsageError(
            "redeal gives a worker the others' examples, which voids differential privacy. Leave it out."
        )

    def play(round: fj.Round, state: fj.State) -> fj.State:
        if is_private and round.cohort.work.steps is None:
            raise fj.UsageError(
                "With epochs, a period would show the largest client's size. Under privacy, give steps."
            )
        deals = not is_private if redeal is None else redeal
        return synchronise(round, state, None, round.cohort.key if deals else None)

    schedule = warm_up_and_decay(learning_rate, warmup_steps, decay_steps, decay_factor)
    return workers(task, schedule, **options).extend(play=play).build("local_sgd")


def workers(task: fj.Task, learning_rate: fj.Rate, **options: Unpack[fj.Options]) -> fj.Method:
    """The hooks of equal workers whose optimisers last, and whose schedule counts steps."""
    base = keeping_optimizers(fj.averaging(task, learning_rate, weighting="uniform", **options))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        return base.solver.descend(*base.solver.gradient(local, batch), step=local.received["step"] + local.steps)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        return reply.replace(steps=local.steps), memory

    return base.extend(server_state={"step": lambda setup: setup.round}, broadcast=("step",), step=step, reply=reply)


def keeping_optimizers(base: fj.Method) -> fj.Method:
    """`base`, whose clients keep their optimiser's state from round to round."""

    def first_state(setup: fj.Setup) -> fj.PyTree:
        return base.solver.optimizer(setup.round).init(setup.params)

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.solver.start(message, client, kept=client.memory["optimizer"])

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        return reply, {**memory, "optimizer": local.optimizer}

    return base.extend(client_state={"optimizer": first_state}, local_init=local_init, reply=reply)


def period_of(cohort: fj.Cohort) -> int:
    """The steps of a round, the same for every worker."""
    return max(1, cohort.work.total_steps(cohort.data.train, cohort.data.train.largest))


def synchronise(round: fj.Round, state: fj.State, steps: jax.Array | None, deal: fj.Key | None) -> fj.State:
    """Have every worker take a period's steps, or fewer `steps`, and average. `deal` keys the shared shuffles."""
    method = round.method
    period = period_of(round.cohort)
    work = dataclasses.replace(round.cohort.work, epochs=None, steps=period)
    round = round.with_cohort(round.cohort.replace(work=work))
    if deal is not None:
        try:
            round.cohort.data.pooled()
        except fj.UsageError as error:
            raise fj.UsageError(f"redeal pools the examples. {error} Or set redeal=False.") from None

    def train(local: fj.Local, client: fj.Client) -> fj.Local:
        def step(local: fj.Local, own: fj.Batch) -> fj.Local:
            batch = own if deal is None else _dealt(deal, client, local.received["step"] + local.steps)
            return method.step(local, batch)

        return (client if steps is None else client.replace(steps=jnp.minimum(client.steps, steps))).train(step, local)

    if deal is not None or steps is not None:
        round = round.extend(train=train)
    return round.train(state).with_server(step=state.server["step"] + (period if steps is None else steps))


def _dealt(key: fj.Key, client: fj.Client, step: jax.Array) -> fj.Batch:
    """A worker's batch at a step of the run. Its share is its own rows' places in that epoch's shuffle of all rows."""
    split = client.data.train
    size = client.size
    epoch, batch = jnp.divmod(step, jnp.maximum(client.work.batches_per_epoch(split, size), 1))
    places = batch * client.work.rows(split) + jnp.arange(client.work.rows(split), dtype=jnp.int32)
    shared = client.data.first_row(split, client.id) + jnp.where(places < size, places, 0)
    total = client.data.pooled().train.offsets[-1]
    rows = fj.permute(fj.derive(key, fj.Purpose.SHUFFLING), shared, total, variant=epoch)
    return client.data.batch(split, rows, places < size)
