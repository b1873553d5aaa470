"""MOON's term: represent an example as the global model does, and not as the client's last model did."""

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Scalar
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.round.algorithm import Method, StatefulTerm
from fedjax_lib.core.step.client import Client, Memory
from fedjax_lib.core.step.solver import Local, Objective
from fedjax_lib.terms.formulas import two_way_contrast


def model_contrastive(mu: Scalar = 1.0, temperature: Scalar = 0.5) -> StatefulTerm:
    """`mu softplus((cos(z, z_previous) - cos(z, z_global)) / temperature)`, on the features `z` of three models.

    The method that has this term keeps each client's last returned model. At a first visit the received model
    stands in for it, so the term is the constant `mu log 2`. Both frozen models run in inference mode.

    Args:
        mu: The term's weight.
        temperature: Divides the similarities.
    """
    checks.number("mu", mu, at_least=0)
    checks.number("temperature", temperature, above=0)

    def loss(objective: Objective) -> jax.Array:
        previous = objective.local.memory["previous"]
        positive = objective.infer("features", objective.local.received)
        negative = jnp.where(previous["exists"], objective.infer("features", previous), positive)
        return mu * two_way_contrast(objective.features, positive, negative, temperature)

    return StatefulTerm(loss, _remembering_models)


def _remembering_models(method: Method) -> Method:
    method.task.require("features")

    def reply(local: Local, client: Client) -> tuple[Reply, Memory]:
        reply, memory = method.reply(local, client)
        return reply, {**memory, "previous": {**local.model, "exists": jnp.ones((), bool)}}

    return method.extend(
        client_state={"previous": lambda setup: {**setup.model, "exists": jnp.zeros((), bool)}}, reply=reply
    )
