"""The names that `fedjax_lib` exports: what users call, and the vocabulary in which methods are written."""

from fedjax_lib.core.base import checks, parts, trees
from fedjax_lib.core.base.branches import when
from fedjax_lib.core.base.compiling import DETERMINISTIC
from fedjax_lib.core.base.loops import repeat
from fedjax_lib.core.base.randomness import Purpose, derive, permute
from fedjax_lib.core.base.state import Model, State
from fedjax_lib.core.base.types import Batch, Key, PyTree, Rate, Record, Scalar, static
from fedjax_lib.core.data import NOBODY, FederatedData, Split
from fedjax_lib.core.evaluation.evaluate import evaluate
from fedjax_lib.core.evaluation.metrics import forgetting
from fedjax_lib.core.exchange.cohort import Cohort, Faults, make_cohort
from fedjax_lib.core.exchange.compatibility import Trait
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Aggregator, Channel, Reply, Weighting
from fedjax_lib.core.exchange.roles import Role
from fedjax_lib.core.exchange.sampling import Draw, Sampler, Sampling
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.exchange.uplink import Arrivals, Packet, Position, Uplink
from fedjax_lib.core.placement.devices import use_all_cores
from fedjax_lib.core.placement.storage import on_host, shard
from fedjax_lib.core.round.algorithm import Algorithm, Method, Stage, StatefulTerm, mixed, staged
from fedjax_lib.core.round.averaging import ClientOptions, Options, averaging
from fedjax_lib.core.round.context import Round
from fedjax_lib.core.round.halves import Halves, halves
from fedjax_lib.core.round.hooks import Message, Setup, zero_params
from fedjax_lib.core.round.mixed_models import Group, Tasks, as_tasks
from fedjax_lib.core.round.stages import advance
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.simulation.simulate import simulate
from fedjax_lib.core.step.client import Client, Memory, Work
from fedjax_lib.core.step.optimizers import DEFAULT_RATE, DefaultRate, Optimizer, rate_at
from fedjax_lib.core.step.solver import Local, LocalOptions, LossTerm, Objective, Solver, local_solver, proximal
from fedjax_lib.core.tasks import filters
from fedjax_lib.core.tasks.freezing import freeze
from fedjax_lib.core.tasks.supervised import classification, next_token, regression
from fedjax_lib.core.tasks.task import PARAMS_AND_STATE, Forward, Layout, Task, Weighted, as_logits, labels_of
from fedjax_lib.core.transforms.drift import measuring_drift
from fedjax_lib.core.transforms.finetuning import finetuned
from fedjax_lib.core.transforms.local_parameters import keeping_private, with_private
from fedjax_lib.core.transforms.quantised_weights import quantised
from fedjax_lib.errors import UsageError

__all__ = [
    "checks",
    "parts",
    "trees",
    "when",
    "DETERMINISTIC",
    "repeat",
    "Purpose",
    "derive",
    "permute",
    "Model",
    "State",
    "Batch",
    "Key",
    "PyTree",
    "Rate",
    "Record",
    "Scalar",
    "static",
    "NOBODY",
    "FederatedData",
    "Split",
    "evaluate",
    "forgetting",
    "Cohort",
    "Faults",
    "make_cohort",
    "Trait",
    "Inbox",
    "Aggregator",
    "Channel",
    "Reply",
    "Weighting",
    "Role",
    "Draw",
    "Sampler",
    "Sampling",
    "ByteCount",
    "Arrivals",
    "Packet",
    "Position",
    "Uplink",
    "use_all_cores",
    "on_host",
    "shard",
    "Algorithm",
    "Method",
    "Stage",
    "StatefulTerm",
    "mixed",
    "staged",
    "ClientOptions",
    "Options",
    "averaging",
    "Round",
    "Halves",
    "halves",
    "Message",
    "Setup",
    "zero_params",
    "Group",
    "Tasks",
    "as_tasks",
    "advance",
    "tunable",
    "simulate",
    "Client",
    "Memory",
    "Work",
    "DEFAULT_RATE",
    "DefaultRate",
    "Optimizer",
    "rate_at",
    "Local",
    "LocalOptions",
    "LossTerm",
    "Objective",
    "Solver",
    "local_solver",
    "proximal",
    "filters",
    "freeze",
    "classification",
    "next_token",
    "regression",
    "PARAMS_AND_STATE",
    "Forward",
    "Layout",
    "Task",
    "Weighted",
    "as_logits",
    "labels_of",
    "measuring_drift",
    "finetuned",
    "keeping_private",
    "with_private",
    "quantised",
    "UsageError",
]
