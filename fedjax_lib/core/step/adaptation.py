"""Training a part of a model while the rest stays as it is."""

import dataclasses

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks, parts
from fedjax_lib.core.base.randomness import Purpose, derive
from fedjax_lib.core.base.state import Model
from fedjax_lib.core.base.types import Batch, PyTree
from fedjax_lib.core.step.client import Client, Work
from fedjax_lib.core.step.solver import Local, Solver


@dataclasses.dataclass(frozen=True, eq=False)
class PartSolver:
    """A solver that moves only `part` of the model. Only the structure of `part` matters.

    The optimiser sees nothing of the rest, so momentum and decay leave it alone, and it is outside the clip norm. The
    compiler drops its gradients.
    """

    solver: Solver
    part: Model

    def restart(self, local: Local) -> Local:
        """`local` with a fresh optimiser for this part."""
        return local.replace(optimizer=self.solver.optimizer(local.round).init(self._own(local.params)))

    def step(self, local: Local, batch: Batch) -> Local:
        counted, gradient = self.solver.gradient(local, batch)
        moved = self.solver.descend(counted.replace(params=self._own(local.params)), self._own(gradient))
        model_state = parts.within(moved.model_state, self.part.model_state)
        return moved.replace(**parts.filled(Model(moved.params, model_state), local.model))

    def _own(self, params: PyTree) -> PyTree:
        return parts.within(params, self.part.params)


def adaptation_work(prefix: str, batch_size: int, epochs: int, steps: int | None = None) -> Work | None:
    """The work of some settings, or None if it is none. `steps` overrides `epochs`. Errors name them with `prefix`."""
    checks.count(f"{prefix}batch_size", batch_size)
    checks.count(f"{prefix}epochs", epochs, at_least=0)
    if steps is None:
        return Work(batch_size, epochs) if epochs else None
    checks.count(f"{prefix}steps", steps, at_least=0)
    return Work(batch_size, steps=steps) if steps else None


def adapted(
    solver: PartSolver, message: dict[str, PyTree], client: Client, work: Work, needed: jax.Array | bool = True
) -> Model:
    """The message's model after `work` on the client's training examples.

    A client for which it is not `needed` takes no step, and neither does an empty one.
    """
    steps = jnp.where(needed, work.total_steps(client.data.train, client.size), 0)
    client = client.replace(key=derive(client.key, Purpose.PERSONAL), work=work, steps=steps)
    return client.train(solver.step, solver.restart(solver.solver.start(message, client))).model
