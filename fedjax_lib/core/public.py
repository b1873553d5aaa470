"""The names that `fedjax_lib` exports."""

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.compiling import DETERMINISTIC
from fedjax_lib.core.base.state import State
from fedjax_lib.core.data import FederatedData, Split
from fedjax_lib.core.evaluation.evaluate import evaluate
from fedjax_lib.core.evaluation.metrics import forgetting, measuring_drift
from fedjax_lib.core.exchange.cohort import Cohort, Faults, make_cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Aggregator, Channel, Reply
from fedjax_lib.core.exchange.roles import Role
from fedjax_lib.core.exchange.sampling import Draw, Sampler, Sampling
from fedjax_lib.core.exchange.server_side import exchange, settle
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.exchange.uplink import Arrivals, Packet, Position, Uplink
from fedjax_lib.core.placement.devices import use_all_cores
from fedjax_lib.core.placement.storage import on_host, shard
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import ClientOptions, Options, averaging
from fedjax_lib.core.round.method import Method, Setup, StatefulTerm, zero_params
from fedjax_lib.core.round.opening import with_opening
from fedjax_lib.core.round.stages import Stage, advance, staged
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.simulation.simulate import simulate
from fedjax_lib.core.step.client import Client, Work
from fedjax_lib.core.step.solver import Local, LocalOptions, LossTerm, Objective, Solver, local_solver, proximal
from fedjax_lib.core.tasks import filters
from fedjax_lib.core.tasks.supervised import classification, next_token, regression
from fedjax_lib.core.tasks.task import PARAMS_AND_STATE, Forward, Layout, Task, Weighted
from fedjax_lib.core.transforms.finetuning import finetuned
from fedjax_lib.core.transforms.local_parameters import keeping_private, with_private
from fedjax_lib.core.transforms.quantised_weights import quantised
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
    "Packet",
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
