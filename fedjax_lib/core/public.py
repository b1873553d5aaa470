"""The names that `fedjax_lib` exports."""

from fedjax_lib.core import filters, trees
from fedjax_lib.core.algorithm import Algorithm
from fedjax_lib.core.averaging import ClientOptions, Options, averaging
from fedjax_lib.core.client import Client, Work
from fedjax_lib.core.cohort import Cohort, Faults, make_cohort
from fedjax_lib.core.compiling import DETERMINISTIC
from fedjax_lib.core.data import FederatedData, Split
from fedjax_lib.core.devices import use_all_cores
from fedjax_lib.core.diagnostics import forgetting, measuring_drift
from fedjax_lib.core.evaluate import evaluate
from fedjax_lib.core.exchange import exchange, settle
from fedjax_lib.core.finetuning import finetuned
from fedjax_lib.core.inbox import Inbox
from fedjax_lib.core.local import Local, LocalOptions, LossTerm, Objective, Solver, local_solver, proximal
from fedjax_lib.core.messages import Aggregator, Channel, Reply
from fedjax_lib.core.method import Method, Setup, StatefulTerm, zero_params
from fedjax_lib.core.opening import with_opening
from fedjax_lib.core.precision import quantised
from fedjax_lib.core.private import keeping_private, with_private
from fedjax_lib.core.roles import Role
from fedjax_lib.core.sampling import Draw, Sampler, Sampling
from fedjax_lib.core.simulate import simulate
from fedjax_lib.core.stages import Stage, advance, staged
from fedjax_lib.core.state import State
from fedjax_lib.core.storage import on_host, shard
from fedjax_lib.core.task import PARAMS_AND_STATE, Forward, Layout, Task, Weighted
from fedjax_lib.core.tasks.supervised import classification, next_token, regression
from fedjax_lib.core.traffic import ByteCount
from fedjax_lib.core.tuning import tunable
from fedjax_lib.core.uplink import Arrivals, Parcel, Position, Uplink
from fedjax_lib.errors import UsageError

__all__ = [
    "DETERMINISTIC",
    "PARAMS_AND_STATE",
    "Aggregator",
    "Algorithm",
    "Arrivals",
    "ByteCount",
    "Channel",
    "Client",
    "ClientOptions",
    "Cohort",
    "Draw",
    "Faults",
    "FederatedData",
    "Forward",
    "Inbox",
    "Layout",
    "Local",
    "LocalOptions",
    "LossTerm",
    "Method",
    "Objective",
    "Options",
    "Parcel",
    "Position",
    "Reply",
    "Role",
    "Sampler",
    "Sampling",
    "Setup",
    "Solver",
    "Split",
    "Stage",
    "State",
    "StatefulTerm",
    "Task",
    "Uplink",
    "UsageError",
    "Weighted",
    "Work",
    "advance",
    "averaging",
    "classification",
    "evaluate",
    "exchange",
    "filters",
    "finetuned",
    "forgetting",
    "keeping_private",
    "local_solver",
    "make_cohort",
    "measuring_drift",
    "next_token",
    "on_host",
    "proximal",
    "quantised",
    "regression",
    "settle",
    "shard",
    "simulate",
    "staged",
    "trees",
    "tunable",
    "use_all_cores",
    "with_opening",
    "with_private",
    "zero_params",
]
