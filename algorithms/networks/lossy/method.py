"""Federated learning over lossy links, in our reading.

Convergence Analysis and System Design for Federated Learning over Wireless Networks, IEEE JSAC 39(12).
"""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

import fedjax_lib as fj
from fedjax_lib import checks
from fedjax_lib.networks.fading import RayleighOptions, rayleigh
from fedjax_lib.networks.meter import metered


class LossyOptions(fj.Options, RayleighOptions, total=False):
    """The settings that `lossy` hands on to `averaging` and to `rayleigh`."""


@fj.tunable("learning_rate")
def lossy(
    task: fj.Task,
    learning_rate: fj.Rate = fj.DEFAULT_RATE,
    *,
    weighting: fj.Weighting = "examples",
    **options: Unpack[LossyOptions],
) -> fj.Algorithm:
    """FedAvg on a shared band, where uploads fade or miss a deadline and each round costs seconds and joules.

        received mean:        w <- w + sum_k r_k a_k d_k / sum_k r_k a_k
        inverse probability:  w <- w + sum_k (r_k / s_k) a_k d_k

    The change `d_k`, of weight `a_k`, arrives (`r_k = 1`) with the chance `s_k` that `networks.rayleigh` gives it. The
    metric `lost` counts the others. In `algorithms.networks`, `convergence_bound` says how loss slows training, and
    `recommend` chooses the cohort, the steps and the radio's settings.

    Travels: the model down; its change up, whole or not at all.
    Clients keep: nothing.
    Server holds: the model.
    Departures: our reading. The paper's abstract gives the ingredients; the formulas and the defaults are ours.
    """
    settings: dict[str, Any] = dict(options)
    network = rayleigh(**{name: settings.pop(name) for name in RayleighOptions.__annotations__ if name in settings})
    method = fj.averaging(task, learning_rate, weighting=weighting, **settings)
    channel = method.channel.replace(uplink=[*method.channel.uplink, network.link])
    return metered(method.extend(channel=channel).build("lossy"), network)


def mean_inverse_arrivals(cohort_size: ArrayLike, chance: ArrayLike) -> np.ndarray:
    """`H = E[1 / R | R >= 1]` for `R` arrivals. Under loss it takes the place of `1 / cohort_size`. It broadcasts."""
    from scipy import stats  # Slow to import, and most runs never need it.

    cohort_size = np.asarray(cohort_size)
    chance = np.asarray(chance, float)
    if cohort_size.dtype.kind not in "iu" or cohort_size.min() < 1:
        raise fj.UsageError(f"cohort_size must be a whole number, at least 1; got {cohort_size}.")
    if not np.all((chance > 0) & (chance <= 1)):
        raise fj.UsageError(f"chance must be above 0 and at most 1; got {chance}.")
    arrivals = np.arange(1, cohort_size.max() + 1)
    chances = stats.binom.pmf(arrivals, cohort_size[..., None], chance[..., None])
    return (chances / arrivals).sum(axis=-1) / chances.sum(axis=-1)


def convergence_bound(
    rounds: ArrayLike,
    cohort_size: int,
    steps: int,
    chance: float,
    *,
    smoothness: float,
    convexity: float,
    variance: float,
    gradient_norm: float,
    heterogeneity: float,
    distance: float,
) -> np.ndarray:
    """A bound on `E F(w) - F*`, adapted from that of Li et al. for FedAvg (arXiv 1907.02189). It is loose.

        V = variance + 6 L heterogeneity + 8 (E - 1)^2 G^2 + 4 E^2 G^2 H
        bound = (L / mu) / (c + T - 1) (2 V / mu + mu c distance^2 / 2),   c = max(8 L / mu, E),   T = rounds E

    It assumes that clients are drawn by size with replacement and averaged equally, that all have one `chance`, and
    that the step size at local step `t` is `2 / (mu (c + t))`.

    Args:
        rounds: The rounds in which something arrives, a share `1 - (1 - chance)^cohort_size` of all. It broadcasts.
        cohort_size: Clients a round.
        steps: Their steps, `E`.
        chance: That an upload arrives.
        smoothness: `L`, of every client's loss.
        convexity: `mu`, its strong convexity.
        variance: The bound on a stochastic gradient's variance, times the sum of the clients' squared shares.
        gradient_norm: `G`, which bounds the root of its mean square.
        heterogeneity: `F*` less the weighted mean of the clients' own least losses.
        distance: From the first model to the best.
    """
    checks.count("steps", steps)
    checks.number("convexity", convexity, above=0)
    checks.number("smoothness", smoothness, at_least=convexity)
    others = {"variance": variance, "gradient_norm": gradient_norm, "heterogeneity": heterogeneity}
    for name, value in {**others, "distance": distance, "rounds": float(np.asarray(rounds).min())}.items():
        checks.number(name, value, at_least=0)
    drift_and_sampling = 8 * (steps - 1) ** 2 + 4 * steps**2 * mean_inverse_arrivals(cohort_size, chance)
    noise = variance + 6 * smoothness * heterogeneity + drift_and_sampling * gradient_norm**2
    condition = smoothness / convexity
    offset = max(8 * condition, steps)
    start = 2 * noise / convexity + convexity * offset * distance**2 / 2
    return condition * start / (offset + np.asarray(rounds) * steps - 1)
