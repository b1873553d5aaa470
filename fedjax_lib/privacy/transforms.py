"""Differential privacy for all of a client's data, as a transform of any method that uploads only a change."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from fedjax_lib.core.base.types import Scalar
from fedjax_lib.core.exchange.uplink import Uplink
from fedjax_lib.privacy.budget import Budget
from fedjax_lib.privacy.clipping import Clipping
from fedjax_lib.privacy.mechanisms import CentralMechanism, LocalMechanism

Factory = TypeVar("Factory", bound=Callable[..., Any])

_SETTINGS = """
    clip: The bound C on the norm of a client's change, or where an adaptive bound starts. By default 1, or 0.1.
        A command lowers the 1 to suit the noise.
    noise_multiplier: The noise z, relative to how far one client can move what gets it. By default 1.
    target_epsilon: The epsilon to spend over `horizon` rounds, in place of a noise multiplier.
    horizon: The rounds that a target epsilon lasts for, and after which no more are played. The command line
        takes it from `rounds`.
    delta: The chance with which the guarantee may fail. It must be below one over the number of clients.
    adaptive: Whether the bound follows a quantile of the norms, by a noised vote whose cost z includes.
    quantile: The share of the clients that an adaptive bound should leave unclipped.
    clip_rate: The step size of an adaptive bound's logarithm.
    vote_noise: The deviation of the vote's noise. By default a twentieth of the cohort and at least z, or 3 z at
        each client under local DP.
"""


def documenting_settings(factory: Factory) -> Factory:
    """Ends a docstring with the settings that all factories of differential privacy share."""
    text = inspect.getdoc(factory) or ""
    factory.__doc__ = text + ("" if "\nArgs:" in text else "\n\nArgs:") + _SETTINGS
    return factory


@documenting_settings
def central(
    clip: Scalar | None = None,
    noise_multiplier: Scalar | None = None,
    *,
    target_epsilon: float | None = None,
    horizon: int | None = None,
    delta: float = 1e-5,
    adaptive: bool = False,
    quantile: Scalar = 0.5,
    clip_rate: Scalar = 0.2,
    vote_noise: Scalar | None = None,
) -> Uplink:
    """Clients clip their changes, and a trusted server adds Gaussian noise to the sum (arXiv 1710.06963).

        mean = (sum_k clip(d_k, C) + normal(0, (z C)^2)) / m

    `m` is the cohort's expected size, and unless a sampler is given each client joins independently. Clients count
    equally, and a round without replies still gets its noise.
    """
    budget = Budget(noise_multiplier, target_epsilon, horizon, delta)
    return CentralMechanism(budget, Clipping(clip, adaptive, quantile, clip_rate, vote_noise)).transform()


@documenting_settings
def local(
    clip: Scalar | None = None,
    noise_multiplier: Scalar | None = None,
    *,
    target_epsilon: float | None = None,
    horizon: int | None = None,
    delta: float = 1e-5,
    adaptive: bool = False,
    quantile: Scalar = 0.5,
    clip_rate: Scalar = 0.2,
    vote_noise: Scalar | None = None,
) -> Uplink:
    """Each client clips its change and adds Gaussian noise itself, so that it need not trust the server.

        reply = clip(d_k, C) + normal(0, (2 z C)^2)

    Clients count equally. The server sees who takes part, so epsilon is that of the client with the most rounds.
    """
    budget = Budget(noise_multiplier, target_epsilon, horizon, delta)
    return LocalMechanism(budget, Clipping(clip, adaptive, quantile, clip_rate, vote_noise)).transform()
