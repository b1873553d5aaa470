"""The gradient of which a client's change is the first-order approximation.

Under SGD the change is `-sum_j c_j grad L_j(v_j)`, where `L_j` is the loss of step `j` with its weight decay, and
`c_j` is the step size summed over the momentum's tail. That is minus the gradient of `sum_j c_j L_j(v_j)` in the
start `v_0`, if each `v_j` is taken to move one for one with `v_0`. Differentiating through the steps drops that
assumption. The two agree for one step, and for a loss without curvature, unless a step's gradient is clipped.
"""

import jax
import jax.numpy as jnp

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.core.base.loops import varying

_Path = tuple[fj.Local, jax.Array, jax.Array]


def replying_exactly(
    method: fj.Method, learning_rate: fj.Rate, momentum: fj.Scalar, weight_decay: fj.Scalar
) -> fj.Method:
    """`method`, whose clients run SGD with these settings, and upload minus that gradient in place of their change."""

    def step(path: _Path, batch: fj.Batch) -> _Path:
        # The weights `c_j` come from running the optimiser's own recurrence on the losses.
        before, velocity, total = path
        after = method.step(before, batch)
        loss = trees.safe_divide(after.loss_sum - before.loss_sum, after.examples - before.examples)
        velocity = momentum * velocity + loss + weight_decay / 2 * trees.dot(before.params, before.params)
        return after, velocity, total + fj.rate_at(learning_rate, 1, before.round) * velocity

    def train(local: fj.Local, client: fj.Client) -> fj.Local:
        def along_the_path(start: fj.PyTree) -> tuple[jax.Array, fj.Local]:
            trained, _, total = client.train(step, (local.replace(params=start), jnp.zeros(()), jnp.zeros(())))
            return total, trained

        gradient, trained = jax.grad(along_the_path, has_aux=True)(varying(local.params))
        return trained.with_scratch(exact_gradient=gradient)

    def reply(local: fj.Local, client: fj.Client) -> tuple[fj.Reply, fj.Memory]:
        reply, memory = method.reply(local, client)
        return reply.replace(delta=trees.scale(local.scratch["exact_gradient"], -1)), memory

    return method.extend(train=train, reply=reply)
