"""Vertical federated reinforcement learning, in our reading.

Qi et al., Federated Reinforcement Learning: Techniques, Applications, and Open Challenges, arXiv 2108.11887; and
Zhuo et al., Federated Deep Reinforcement Learning, arXiv 1901.08277.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import checks, samplers
from fedjax_lib.algorithms.baselines.centralized import centralized
from fedjax_lib.algorithms.reinforcement.horizontal_rl import ADAM_RATE
from fedjax_lib.algorithms.reinforcement.vertical_rl.agents import JointPolicy
from fedjax_lib.core.base.loops import varying
from fedjax_lib.environments.episodes import play
from fedjax_lib.environments.policy_gradient import PolicyTask, policy_task, training_keys
from fedjax_lib.models import MLP


@fj.tunable("learning_rate")
def vertical_rl(
    task: fj.Task,
    learning_rate: fj.Rate = ADAM_RATE,
    *,
    observers: Sequence[int] = (),
    message_size: int = 4,
    sigma: fj.Scalar = 0.0,
    encoder_hidden: Sequence[int] = (),
    optimizer: fj.Optimizer = "adam",
    learning_rate_decay: fj.Scalar = 1.0,
) -> fj.Algorithm:
    """One agent acts on its part of an observation, and on messages from support agents that see the other parts.

        agent k:   m_k = tanh(enc_k(o_k)) + sigma * normal        (no noise on the decision agent's own)
        decision:  pi = head(m_0, m_1, ...);   the loss of `horizontal_rl`;   G_k = d loss / d m_k
        support:   descends along G_k, taken back through its encoder

    The task's model is the head. The agents together play the episodes of all the data's clients, so a round is
    the cohort's epochs or steps over those. Messages are noisy in evaluation too.

    Travels: up, each support agent's message for every step that is played; down, that message's gradient.
    Clients keep: an encoder each, and its optimiser's state.
    Server holds: as the decision agent, its own encoder, the head, and their optimiser's state.
    Departures: this is our reading, a split network under the policy gradient; Zhuo et al. learn Q-networks. The
        gradients reveal something of the rewards, and the noise has no accounted privacy budget.

    Args:
        observers: The agent that sees each number of an observation: 0 decides, 1 and up support, and -1 is nobody.
            By default the decision agent sees the first half, and one support agent the second.
        message_size: The numbers in a message.
        sigma: The deviation of the noise on a support agent's messages.
        encoder_hidden: The widths of an encoder's hidden layers.
        optimizer: The agents' optimiser: a name, or a function from the step size to an optax transformation.
    """
    if not isinstance(task, PolicyTask):
        raise fj.UsageError(
            "vertical_rl learns a policy, so it needs an environment with episodes: data.name=cartpole, or in Python "
            "the task environments.cartpole(clients=1).task(module)."
        )
    task.refuse_frozen_part("vertical_rl", "it builds the agents' networks around the policy")
    checks.count("message_size", message_size)
    for width in encoder_hidden:
        checks.count("encoder_hidden", width)
    environment = task.environment
    agents = JointPolicy(task.policy, MLP(message_size, encoder_hidden), tuple(observers), sigma)
    joint = policy_task(environment, agents.policy, convolution=task.convolution)
    base = centralized(joint, learning_rate, optimizer=optimizer, learning_rate_decay=learning_rate_decay).method

    def local_init(message: fj.Message, client: fj.Client) -> fj.Local:
        return base.local_init(message, client).with_scratch(played=jnp.zeros((), jnp.int32))

    def step(local: fj.Local, batch: fj.Batch) -> fj.Local:
        keys = training_keys(batch, fj.derive(local.key, fj.Purpose.STEPS, local.steps))
        episodes = play(environment, agents.policy, local.params, batch["x"], keys)
        local = local.replace(
            steps=local.steps + 1,
            examples=local.examples + jnp.sum(batch["mask"], dtype=jnp.int32),
            loss_sum=local.loss_sum - jnp.sum(episodes.returns, where=batch["mask"]),
        ).with_scratch(played=local.scratch["played"] + jnp.sum(episodes.alive & batch["mask"], dtype=jnp.int32))
        return base.solver.descend(local, agents.gradient(environment, varying(local.params), episodes, batch))

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = base.reply(local, client)
        return reply, {**memory, "played": local.scratch["played"]}

    def play_round(round: fj.Round, state: fj.State) -> fj.State:
        if round.cohort.faults is not None:
            raise fj.UsageError("vertical_rl needs every agent at every step. Leave out drop-outs and stragglers.")
        inbox, kept = round.train_pooled(state)
        size = agents.policy.draws * jax.dtypes.canonicalize_dtype(float).itemsize
        messages = inbox.accepted * kept["played"]
        round.transmit("up", size, messages)
        round.transmit("down", size, messages)
        return round.update(state, inbox).with_server(solver=kept["solver"])

    hooks = base.extend(local_init=local_init, step=step, reply=reply, play=play_round, sampler=samplers.everyone())
    return hooks.build("vertical_rl")
