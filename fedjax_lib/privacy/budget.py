"""How much noise a round gets, and whether it may be played at all."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Scalar
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.errors import UsageError
from fedjax_lib.privacy import accounting
from fedjax_lib.privacy.accounting import Amplification, Terms
from fedjax_lib.privacy.ledger import PrivacyLedger


@dataclasses.dataclass(frozen=True, eq=False)
class Budget:
    """Either a noise multiplier, or an epsilon to spend over `horizon` rounds."""

    noise_multiplier: Scalar | None
    target_epsilon: float | None
    horizon: int | None
    delta: float

    def __post_init__(self) -> None:
        checks.number("delta", self.delta, above=0, below=1)
        if self.noise_multiplier is not None:
            checks.number("noise_multiplier", self.noise_multiplier, at_least=0)
        if self.target_epsilon is not None:
            if checks.is_traced((self.target_epsilon, self.delta)):
                raise UsageError("target_epsilon and its delta cannot be traced. Sweep noise_multiplier instead.")
            checks.number("target_epsilon", self.target_epsilon, above=0)
            if self.noise_multiplier is not None:
                raise UsageError(
                    f"target_epsilon={self.target_epsilon} decides the noise, and so excludes "
                    f"noise_multiplier={self.noise_multiplier}. Set one of them to None."
                )
            if self.horizon is None:
                raise UsageError("horizon is needed with a target_epsilon: give the rounds that it must last for.")
            checks.count("horizon", self.horizon)
        accounting.library()  # A missing extra shows now, and not after the training.

    @property
    def last_round(self) -> int | None:
        return None if self.target_epsilon is None else self.horizon

    def check_population(self, clients: int) -> None:
        if not checks.is_traced(self.delta) and self.delta * clients >= 1:
            raise UsageError(
                f"delta must be below one over the {clients} clients, or publishing some client's data would meet "
                f"the guarantee; got {self.delta}."
            )

    def check_cohort(self, cohort: Cohort) -> None:
        if cohort.law.kind == "scored":
            raise UsageError(
                f"The sampler {cohort.drawn_by!r} chooses by the clients' data, which no noise covers. Use another."
            )
        if cohort.repeats and self.target_epsilon is not None:
            raise UsageError(
                "target_epsilon plans for one reply a client and round, and this cohort may hold a client twice. "
                "Sample without replacement, or give a noise_multiplier."
            )

    def with_noise(self, sampling: Terms) -> Terms:
        if self.target_epsilon is None:
            return sampling._replace(noise=1.0 if self.noise_multiplier is None else self.noise_multiplier)
        noise = accounting.calibrate(sampling, self.horizon, float(self.target_epsilon), float(self.delta))
        return sampling._replace(noise=noise)

    def allows(self, ledger: PrivacyLedger, planned: Terms, as_planned: jax.Array | bool = True) -> jax.Array:
        """The noise for a target holds for `horizon` rounds of one sampling, and for no others."""
        if self.last_round is None:
            return jnp.ones((), bool)
        return as_planned & ledger.has_only(planned) & (ledger.played < self.last_round)


def credited_sampling(cohort: Cohort, clients_remember: bool) -> Terms:
    """The amplification that a cohort's law earns, if the cohort stays secret.

    In a cohort of fixed size one client's presence is another's absence. If that other remembers it, later rounds
    show it, and the bound for such cohorts no longer applies.
    """
    kind, rate = cohort.law
    population = cohort.data.participants
    if kind == "poisson" and rate < 1:
        return Terms(Amplification.POISSON, float(np.float32(rate)), cohort.size, population)
    if kind == "uniform" and cohort.size < population and not clients_remember:
        return Terms(Amplification.UNIFORM, 0.0, cohort.size, population)
    return Terms()
