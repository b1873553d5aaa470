"""Horizontal federated reinforcement learning.

Qi et al., Federated Reinforcement Learning: Techniques, Applications, and Open Challenges, arXiv 2108.11887; and
Jin et al., Federated Reinforcement Learning with Environment Heterogeneity, arXiv 2204.02634.
"""

from collections.abc import Sequence
from typing import TypedDict, Unpack

from fedjax_lib.core.base.types import Rate, Scalar
from fedjax_lib.core.exchange.messages import Aggregator, Reply, Weighting
from fedjax_lib.core.exchange.uplink import Uplink
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.averaging import averaging
from fedjax_lib.core.round.hooks import Message
from fedjax_lib.core.round.tuning import tunable
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.optimizers import DefaultRate, Optimizer
from fedjax_lib.core.step.solver import Local, LossTerm
from fedjax_lib.core.tasks.task import Task
from fedjax_lib.environments.tasks import ControlTask
from fedjax_lib.errors import UsageError

ADAM_RATE = DefaultRate(0.01)


class AgentOptions(TypedDict, total=False):
    """The settings of `averaging` that suit Adam."""

    learning_rate_decay: Scalar
    weight_decay: Scalar
    clip_norm: Scalar | None
    terms: Sequence[LossTerm]
    aggregator: Aggregator | None
    uplink: Sequence[Uplink]
    server_learning_rate: Rate
    server_optimizer: Optimizer


@tunable("learning_rate")
def horizontal_rl(
    task: Task,
    learning_rate: Rate = ADAM_RATE,
    *,
    optimizer: Optimizer = "adam",
    weighting: Weighting = "uniform",
    **options: Unpack[AgentOptions],
) -> Algorithm:
    """Agents learn in environments that differ, and the server averages their policies or their Q tables.

    In an `Environment`, a step plays a batch of `M` episodes and follows the policy gradient. In a finite MDP, with
    the model `table` and the optimiser "sgd", it is a step of QAvg:

        policy:  R_t = r_t + discount R_{t+1};   b_t = the mean of R_t over the other M - 1 episodes
                 loss = -(1/M) sum_episodes sum_t (R_t - b_t) log pi(a_t | s_t)
        QAvg:    Q <- (1 - lr) Q + lr (r + discount P_k max_a Q)
        server:  w <- mean_S w_k

    Travels: the model down; its change up.
    Clients keep: the state of their optimiser.
    Server holds: the model.
    Departures: a step is weighted by its reward-to-go less a baseline, where the survey takes the whole episode's
        reward. As is usual, the factor `discount^t` is left out.
    """
    if not isinstance(task, ControlTask):
        raise UsageError(
            "horizontal_rl learns to act, so it needs an environment: data.name=cartpole, or in Python the task "
            "environments.cartpole().task(module)."
        )
    base = averaging(task, learning_rate, optimizer=optimizer, weighting=weighting, **options)

    def local_init(message: Message, client: Client) -> Local:
        return base.solver.start(message, client, kept=client.memory["optimizer"])

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        reply, memory = base.reply(local, client)
        return reply, {**memory, "optimizer": local.optimizer}

    return base.extend(
        client_state={"optimizer": lambda setup: base.solver.optimizer(setup.round).init(setup.params)},
        local_init=local_init,
        reply=reply,
    ).build("horizontal_rl")
