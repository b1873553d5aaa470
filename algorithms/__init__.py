"""Federated methods. Each is a factory that takes a task and its settings, and returns an `Algorithm`."""

from fedjax_lib.algorithms.baselines.centralized import centralized
from fedjax_lib.algorithms.baselines.local import local
from fedjax_lib.algorithms.optimisation.fedavg import fedavg
from fedjax_lib.algorithms.optimisation.feddyn import feddyn
from fedjax_lib.algorithms.optimisation.fedopt import fedadagrad, fedadam, fedavgm, fedyogi
from fedjax_lib.algorithms.optimisation.fedprox import fedprox
from fedjax_lib.algorithms.optimisation.fedsgd import fedsgd
from fedjax_lib.algorithms.optimisation.scaffold import scaffold
from fedjax_lib.algorithms.personalisation.ditto import ditto
from fedjax_lib.algorithms.personalisation.pfedhn import pfedhn

# The command line, the docs' catalogue and the test battery all find methods through this list.
__all__ = [
    "centralized",
    "ditto",
    "fedadagrad",
    "fedadam",
    "fedavg",
    "fedavgm",
    "feddyn",
    "fedprox",
    "fedsgd",
    "fedyogi",
    "local",
    "pfedhn",
    "scaffold",
]
