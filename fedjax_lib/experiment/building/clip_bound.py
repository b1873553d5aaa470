"""A default clipping bound under which the noise of a whole private run leaves the weights usable.

The noise is proportional to the bound, and piles up over the rounds. No row is read for the choice.
"""

import math

from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.experiment.building.step_size import rounded_down
from fedjax_lib.experiment.config.schema import Config
from fedjax_lib.privacy.accounting import Terms
from fedjax_lib.privacy.budget import Budget, credited_sampling

# The deviation of all the noise on one weight. Layers multiply theirs, so a deep model bears less.
_LINEAR_NOISE = 0.13
_DEEP_NOISE = 0.05
_LARGEST_BOUND = 1.0


def suit_clip_bound(config: Config, cohort: Cohort) -> None:
    """Set the bound of `dp_fedavg` or of `privacy`, unless it is given or adaptive. `cohort` has its sampler's law."""
    section = "algorithm" if config.algorithm.name == "dp_fedavg" else "privacy"
    keys = getattr(config, section)
    kind = getattr(keys, "privacy", keys.name)
    if kind not in ("central", "local") or keys.clip is not None or keys.adaptive:
        return
    budget = Budget(keys.noise_multiplier, keys.target_epsilon, keys.horizon, keys.delta)
    clients = cohort.law.rate * cohort.data.participants if cohort.law.kind == "poisson" else cohort.size
    if kind == "central":
        noise = budget.with_noise(credited_sampling(cohort, clients_remember=False)).noise / clients
    else:
        noise = 2 * budget.with_noise(Terms()).noise / math.sqrt(clients)
    piled_up = noise * math.sqrt(keys.horizon)
    bearable = _LINEAR_NOISE if config.model.name == "linear" else _DEEP_NOISE
    bound = rounded_down(bearable / piled_up) if piled_up * _LARGEST_BOUND > bearable else _LARGEST_BOUND
    setattr(config, section, keys.model_copy(update={"clip": bound}))
