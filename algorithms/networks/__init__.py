"""Methods that plan for the time, energy and losses of their network, and the functions with which they plan."""

from fedjax_lib.algorithms.networks.fedl_wireless import local_accuracy, training_cost
from fedjax_lib.algorithms.networks.lossy.method import convergence_bound
from fedjax_lib.algorithms.networks.lossy.schedule import (
    Pilot,
    Schedule,
    fit_rounds,
    recommend,
    run_pilots,
    run_to_target,
)
from fedjax_lib.networks.allocation import cpu_frequencies, upload_powers

__all__ = [
    "Pilot",
    "Schedule",
    "convergence_bound",
    "cpu_frequencies",
    "fit_rounds",
    "local_accuracy",
    "recommend",
    "run_pilots",
    "run_to_target",
    "training_cost",
    "upload_powers",
]
