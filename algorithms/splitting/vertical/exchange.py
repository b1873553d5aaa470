"""What passes between the parties for one batch, what each learns from it, and its size."""

import dataclasses
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.algorithms.splitting.vertical.leakage import Defence, defend
from fedjax_lib.algorithms.splitting.vertical.network import ACTIVE, ByParty, JointNetwork, passive
from fedjax_lib.algorithms.splitting.vertical.secure_sum import SecureSum
from fedjax_lib.core import kernels
from fedjax_lib.core.base.loops import varying
from fedjax_lib.core.tasks.task import masked_mean


class Transcript(NamedTuple):
    """One exchange: the outputs that the active party `received`, and the gradient that it `sent` for each.

    Where it reads only their sum, there is one of each. `clipped` counts the entries out of a secure sum's range.
    """

    received: list[jax.Array]
    sent: list[jax.Array]
    clipped: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class PartyExchange:
    """Outputs go to the active party and gradients come back. Then every party takes `local_steps` steps."""

    network: JointNetwork
    solver: fj.Solver
    local_steps: int
    mu: fj.Scalar
    defence: Defence
    noise: fj.Scalar
    secure: SecureSum | None

    def step(self, local: fj.Local, batch: fj.Batch) -> tuple[fj.Local, Transcript]:
        key = fj.derive(local.key, fj.Purpose.STEPS, local.steps)
        anchor = local.params
        gradient, model_state, loss, transcript = self._gradient(local, batch, key, None)

        def stale_step(_: jax.Array, local: fj.Local) -> fj.Local:
            gradient, model_state = self._gradient(local, batch, key, transcript)[:2]
            pulled = trees.add(gradient, trees.subtract(local.params, anchor), self.mu)
            return self.solver.descend(local.replace(model_state=model_state), pulled)

        local = self.solver.descend(local.counting(batch, loss).replace(model_state=model_state), gradient)
        return jax.lax.fori_loop(1, self.local_steps, stale_step, local) if self.local_steps > 1 else local, transcript

    def count_traffic(self, round: fj.Round, state: fj.State) -> None:
        """Count the messages of the steps that `round` has taken. Padding is not sent."""
        data = round.cohort.data.pooled()
        exchanges = round.counts["steps"]
        rows = round.cohort.work.examples_in(exchanges, data.train, data.train.size_of(0))
        messages, _ = jax.eval_shape(self.network.messages, state.params, state.model_state, data.sample(), None)
        round.transmit("down", trees.size_in_bytes(messages), rows)
        if self.secure is None:
            round.transmit("up", trees.size_in_bytes(messages), rows)
            return
        overhead_up, overhead_down = self.secure.overhead(len(messages))
        round.transmit("up", 4 * sum(each.size for each in messages), rows)
        round.transmit("up", overhead_up, exchanges)
        round.transmit("down", overhead_down, exchanges)

    def _gradient(
        self, local: fj.Local, batch: fj.Batch, key: fj.Key, stale: Transcript | None
    ) -> tuple[ByParty, ByParty, jax.Array, Transcript]:
        """Every party's gradient and next state, and the loss: from a new exchange, or from the `stale` one."""
        network = self.network
        state = local.model_state

        def active_loss(params: fj.PyTree, received: list[jax.Array]) -> tuple[jax.Array, fj.PyTree]:
            outputs, own_state = network.outputs(params, state, received, batch, key)
            return masked_mean(network.losses(outputs, batch), batch), own_state

        def gradient(params: ByParty) -> tuple[ByParty, ByParty, jax.Array, Transcript]:
            others = {party: params[party] for party in passive(params)}
            send = partial(network.messages, state=state, batch=batch, key=key)
            messages, pull_back, states = jax.vjp(send, others, has_aux=True)
            received, clipped = (stale.received, stale.clipped) if stale else self._receive(messages, batch, key)
            differentiate = jax.value_and_grad(active_loss, (0, 1), has_aux=True)
            (loss, own_state), (own, at_cut) = differentiate(params[ACTIVE], received)
            sent = stale.sent if stale else self._defended(at_cut, batch, key)
            (theirs,) = pull_back(sent * len(messages) if network.sums_passive else sent)
            return {ACTIVE: own, **theirs}, {ACTIVE: own_state, **states}, loss, Transcript(received, sent, clipped)

        return kernels.accelerate_backward(gradient, network.bottom.convolution)(varying(local.params))

    def _receive(self, messages: list[jax.Array], batch: fj.Batch, key: fj.Key) -> tuple[list[jax.Array], jax.Array]:
        if self.secure is None:
            return self.network.joined(messages), jnp.zeros((), jnp.int32)
        total, clipped = self.secure.total(messages, batch["mask"], fj.derive(key, fj.Purpose.UPLINK))
        return [total], clipped

    def _defended(self, gradients: list[jax.Array], batch: fj.Batch, key: fj.Key) -> list[jax.Array]:
        return [
            defend(self.defence, gradient, batch["mask"], fj.derive(key, fj.Purpose.SERVER, index), self.noise)
            for index, gradient in enumerate(gradients)
        ]
