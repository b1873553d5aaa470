"""The ways in which a method could go around the noise, each refused with its reason.

What a server reads is found by tracing its hooks, so a method of the user's own is held to the same rules.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Key, PyTree
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.roles import Payload, Role
from fedjax_lib.core.exchange.uplink import UPLINK, Position
from fedjax_lib.core.kernels.rewrite import needed
from fedjax_lib.core.round.algorithm import client_of
from fedjax_lib.core.round.method import Method, Setup
from fedjax_lib.errors import UsageError

# Models take their shapes from `example`, inside calls that tracing cannot see through.
_PUBLIC = (
    *(f"state.{name}" for name in ("params", "model_state", "server", "round")),
    *(f"inbox.{name}" for name in ("combined.delta", "share", "accepted", "cohort.key", "cohort.data.example")),
    *("key", "data.example"),
)
_SEEN_BY_THE_SERVER = tuple(
    f"inbox.{name}" for name in ("replies", "weights", "counts.replies", "cohort.clients", "cohort.present")
)


def check_method(name: str, position: Position, method: Method) -> None:
    """Refuse what can be seen when a method is built. The engine refuses uploads of other roles by itself."""
    if method.play is not None:
        raise UsageError(
            f"{name} accounts for one exchange a round, and this method plays rounds of its own kind. Use another."
        )
    if not isinstance(method.channel.weighting, str):
        raise UsageError(f"weighting must be left out: under {name} every client counts the same.")
    stages = method.channel.uplink
    if len(audited := [stage.name for stage in stages if stage.audit]) > 1:
        raise UsageError(f"uplink may hold one stage of differential privacy; got {' and '.join(audited)}.")
    if position is Position.CLIP:
        own = [stage.name for stage in stages].index(name)
        if later := [stage.name for stage in stages[own + 1 :] if stage.position < Position.MASK]:
            raise UsageError(f"{later[0]} comes after the clip of {name}, and could undo its bound. Put it earlier.")
        if halves := [stage.name for stage in stages[:own] if stage.unpack and stage.position is not Position.ATTACK]:
            raise UsageError(f"{halves[0]} acts on the server after the noise of {name}, and sees who replied.")


def check_payload(name: str, payload: Payload) -> None:
    if Role.DELTA not in payload:
        raise UsageError(f"{name} protects a model's change, and this method uploads none. Leave it out.")
    for path, leaf in jax.tree.leaves_with_path(payload.get(Role.MODEL_STATE)):
        if trees.is_float(leaf):
            raise UsageError(
                f"{name} does not cover the model's untrained state {jax.tree_util.keystr(path)}: it is computed "
                "from a client's data, and noise would make a variance negative. Use GroupNorm in place of BatchNorm."
            )


def audit(name: str, cohort_is_secret: bool, method: Method, state: State, inbox: Inbox) -> None:
    """Refuse a server whose models, state or messages depend on anything that is neither public nor noised."""
    data, key, task = inbox.cohort.data, inbox.cohort.key, method.task
    if unseen := sorted(set(state.server) - {*method.server_state, UPLINK}):
        raise UsageError(f"{name} does not cover the server's {unseen[0]}, which this method fills on the host.")
    client = client_of(state, jnp.zeros((), jnp.int32), key, data)

    def first_state(key: Key, data: FederatedData) -> PyTree:
        setup = Setup(key, data, *task.layout.split(task.init(key, data.sample())))
        return [make(setup) for make in (*method.server_state.values(), method.server_model) if make is not None]

    def update(state: State, inbox: Inbox) -> PyTree:
        after = method.server_update(state, inbox)
        return after.params, after.model_state, {**after.server, UPLINK: None}

    reads = {
        "first state": _inputs_read(first_state, key=key, data=data),
        "update": _inputs_read(update, state=state, inbox=inbox),
        "message": _inputs_read(lambda state: method.send(state, client), state=state),
        "global model": _inputs_read(lambda state: method.global_model(state), state=state),
    }
    allowed = _PUBLIC if cohort_is_secret else _PUBLIC + _SEEN_BY_THE_SERVER
    for part, paths in reads.items():
        if private := [path for path in paths if not path.startswith(allowed)]:
            raise UsageError(
                f"{name} does not cover {private[0]}, on which the server's {part} depends in this method. "
                "Use a method or a setting that does without it."
            )


def _inputs_read(function: Callable[..., PyTree], **inputs: Any) -> list[str]:
    """The paths of the leaves that the result may depend on."""
    jaxpr = jax.make_jaxpr(lambda inputs: function(**inputs))(inputs).jaxpr
    operands = [atom for equation in needed(jaxpr.eqns, jaxpr.outvars) for atom in equation.invars]
    read = set(map(id, [*operands, *jaxpr.outvars]))
    paths = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in jax.tree.leaves_with_path(inputs)]
    return [path for path, variable in zip(paths, jaxpr.invars, strict=True) if id(variable) in read]
