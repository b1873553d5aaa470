"""pFedMe. Dinh et al., Personalized Federated Learning with Moreau Envelopes, arXiv 2006.08848."""

from functools import partial
from typing import Unpack

import jax

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.personalisation._common.personal_models import Adaptation, adapting, remembering
from fedjax_lib.algorithms.personalisation._common.proximal import require_stable, towards

_PERSONAL_RATE = fj.DefaultRate(0.05)


@fj.tunable("learning_rate", lam="log:1:30")
def pfedme(
    task: fj.Task,
    learning_rate: fj.Rate = 0.01,
    *,
    lam: fj.Scalar = 15.0,
    personal_learning_rate: fj.Rate = _PERSONAL_RATE,
    inner_steps: int = 5,
    keep_personal: bool = False,
    adaptation_steps: int = 20,
    adaptation_batch_size: int = 20,
    weighting: fj.Weighting = "uniform",
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """On each batch a personal model seeks the proximal point of a local copy, which then moves towards it.

        start:       theta = u = w
        each batch:  inner_steps times:  theta <- theta - personal_lr (g(theta) + lam (theta - u))
                     u <- u - lr lam (u - theta)
        server:      w <- w + server_lr mean_S (u_k - w)

    The paper's beta is `server_learning_rate`. The optimiser's settings are those of `theta`.

    Travels: the model down; the change of its local copy up.
    Clients keep: nothing; with `keep_personal`, a personal model.
    Server holds: the model.
    Departures: in the paper every client trains in every round, and a sample uploads. Nothing carries over from one
        round to the next, so here the sample trains, and the others when they predict: the models are the same, for
        less work. The authors' code has `weighting="examples"` and `weight_decay=0.001`.

    Args:
        learning_rate: The step size of the local copy `u`: a number, or a schedule over rounds.
        lam: The strength of the pull between the two, lambda.
        personal_learning_rate: The step size of `theta`. Times `lam` plus the loss's curvature, it must be below 2.
        inner_steps: The steps of `theta` on each batch.
        keep_personal: A client predicts with its `theta` of the last round in which it was sampled, if any.
        adaptation_steps: The batches on which a client otherwise trains before it predicts. In the paper, a round's.
        adaptation_batch_size: The examples of each of those batches.
    """
    require_stable("learning_rate", learning_rate, "lam", lam)
    require_stable("personal_learning_rate", personal_learning_rate, "lam", lam)
    checks.count("inner_steps", inner_steps)

    def pull(objective: fj.Objective) -> jax.Array:
        distance = trees.subtract(objective.params, objective.local.scratch["copy"])
        return lam / 2 * trees.dot(distance, distance)

    base = fj.averaging(task, personal_learning_rate, pull, weighting=weighting, **options)

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.local_init(message, client).with_scratch(copy=message["params"])

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        local = jax.lax.fori_loop(0, inner_steps, lambda _, now: base.step(now, batch), local)
        rate = fj.rate_at(learning_rate, options.get("learning_rate_decay", 1.0), local.round)
        return local.with_scratch(copy=towards(local.scratch["copy"], local.params, rate * lam))

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        return base.reply(local.replace(params=local.scratch["copy"]), client)

    algorithm = base.extend(local_init=local_init, step=step, reply=reply).build("pfedme")
    adaptation = Adaptation(adaptation_steps, adaptation_batch_size)
    return algorithm.varied(partial(remembering if keep_personal else adapting, adaptation))
