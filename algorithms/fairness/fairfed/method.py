"""FairFed. Ezzeldin et al., FairFed: Enabling Group Fairness in Federated Learning, arXiv 2110.00857."""

from functools import partial
from typing import Literal, Unpack, get_args

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, trees
from fedjax_lib.algorithms.fairness._common.cells import weighing_cells
from fedjax_lib.algorithms.fairness._common.weighting import steered, stretched
from fedjax_lib.algorithms.fairness.fairfed.fairbatch import with_fairbatch
from fedjax_lib.algorithms.fairness.fairfed.fairrep import with_fairrep, with_offsets
from fedjax_lib.algorithms.fairness.fairfed.survey import cell_counts, gap_of, no_counts, no_standing, survey
from fedjax_lib.core.evaluation.groups import CRITERIA, Criterion

Debias = Literal["none", "reweight", "pooled_reweight", "fairbatch", "fairrep"]
_LEAST_WEIGHT = 1e-12  # So a cohort whose weights have all reached 0 is averaged by its examples.


@fj.tunable("learning_rate")
def fairfed(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    beta: fj.Scalar = 1.0,
    criterion: Criterion = "equal_opportunity",
    debias: Debias = "reweight",
    clip_weights: bool = True,
    fairbatch_step: fj.Scalar = 0.005,
    equalised_odds: bool = False,
    fairrep_keep: fj.Scalar = 0.0,
    **options: Unpack[fj.Options],
) -> fj.Algorithm:
    """Clients debias locally, and those whose disparity between two groups is nearest the global one gain weight.

        gap_k = |disparity - disparity_k|,  or  |accuracy - accuracy_k|  where the client's disparity is undefined
        r_k <- max(0, r_k - beta (gap_k - mean_S gap));   w <- sum_S r_k w_k / sum_S r_k

    The label and the field "sensitive" are binary. `r_k` starts at the client's share of the examples, and stays
    with the client. Each of a round's three exchanges needs only sums, so all can be secure. The metric `disparity`
    is the received model's on the cohort's training data; where it is undefined it is NaN, and no `r_k` moves.

    Travels: the model and the cohort's disparity down; counts, a gap, a weight and the weighted change up, in three
        exchanges.
    Clients keep: their weight, their counts by group and label, and what their debiasing needs.
    Server holds: the model, and the cohort's disparity, accuracy and mean gap.
    Departures: the paper leaves open where `r_k` starts and what becomes of it below 0. Disparities are those of the
        cohort, where the paper has everyone take part. FairBatch draws with replacement, and FairRep is our reading.

    Args:
        beta: The step size of the weights; 0 is FedAvg with local debiasing. Lower it for many clients.
        criterion: The disparity: in the recall of class 1, or in the share that is predicted 1.
        debias: "reweight" makes group and label independent on each client, and "pooled_reweight" in the cohort,
            whose counts the server then learns. "fairbatch" draws more from the group with the higher loss.
            "fairrep", in our reading, removes the inputs' linear dependence on the group, also when predicting.
        clip_weights: Stops each `r_k` at 0. The paper does not say what becomes of weights below that.
        fairbatch_step: How far FairBatch moves a group's share of the positives before each epoch.
        equalised_odds: FairBatch moves the shares of whichever label has the wider gap in loss.
        fairrep_keep: The share of the dependence that FairRep leaves in.
    """
    checks.number("beta", beta, at_least=0)
    checks.choice("criterion", criterion, CRITERIA)
    checks.choice("debias", debias, get_args(Debias))
    checks.number("fairbatch_step", fairbatch_step, at_least=0, at_most=1)
    checks.number("fairrep_keep", fairrep_keep, at_least=0, at_most=1)
    plain = fj.averaging(with_offsets(task) if debias == "fairrep" else task, learning_rate, **options)
    plain = steered(plain, needs_only_sums=True)
    base = {
        "none": plain,
        "reweight": weighing_cells(plain, lambda local: independence_weights(cell_counts(local.memory["counts"]))),
        "pooled_reweight": weighing_cells(plain, lambda local: independence_weights(local.received["standing"].cells)),
        "fairbatch": with_fairbatch(plain, fairbatch_step, equalised_odds),
        "fairrep": with_fairrep(plain, fairrep_keep),
    }[debias]
    pools_cells = debias == "pooled_reweight"

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        standing = local.received["standing"]
        share = client.size / base.channel.total_weight(client.data)
        excess = standing.defined * (gap_of(memory["counts"], standing, criterion) - standing.mean_gap)
        weight = share + memory["weight_shift"] - beta * excess
        weight = jnp.maximum(weight, 0) if clip_weights else weight
        sent = weight + _LEAST_WEIGHT * share
        delta = trees.scale(reply.delta, trees.safe_divide(sent, share))  # The channel multiplies by the share.
        return reply.replace(delta=delta, statistics=sent), {**memory, "weight_shift": weight - share}

    def server_update(state: fj.State, inbox: fj.Inbox) -> fj.State:
        return base.server_update(state, stretched(inbox, trees.safe_divide(inbox.share, inbox.combined.statistics)))

    def play(round: fj.Round, state: fj.State) -> fj.State:
        return round.train(state.with_server(standing=survey(round, state, criterion, pools_cells)))

    return base.extend(
        server_state={"standing": partial(no_standing, pools_cells)},
        client_state={"counts": partial(no_counts, base.task), "weight_shift": lambda _: 0.0},
        broadcast=("standing",),
        metrics=("disparity",),
        reply=reply,
        server_update=server_update,
        play=play,
    ).build("fairfed")


def independence_weights(counts: jax.Array) -> jax.Array:
    """Kamiran and Calders' weights by group and label, under which the two are independent."""
    counts = counts.astype(float)
    expected = trees.safe_divide(counts.sum(axis=1, keepdims=True) * counts.sum(axis=0), counts.sum())
    return jnp.where(counts > 0, trees.safe_divide(expected, counts), 1)
