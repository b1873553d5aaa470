"""One network made of every party's: each runs the task's model on its own columns, and the active party joins them."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax.typing import ArrayLike

import fedjax_lib as fj
from fedjax_lib import trees
from fedjax_lib.datasets.vertical import column_axis, holdings, require_parties
from fedjax_lib.models import MLP

Top = Literal["sum", "trainable"]
ByParty = dict[str, fj.PyTree]
"""Under "party_0", the active party, "party_1" and so on."""

ACTIVE = "party_0"
_LAYOUT = fj.Layout(
    lambda model: (model["params"], model["state"]), lambda params, state: {"params": params, "state": state}
)


def passive(parties: ByParty) -> list[str]:
    return [f"party_{index}" for index in range(1, len(parties))]


@dataclasses.dataclass(frozen=True, eq=False)
class JointNetwork:
    """The parties' networks as pure functions, which train if they have a key and infer if it is None.

    A party's parameters are its "bottom" and, under a trainable top, its "cut"; the active party's also the "top". Its
    state holds the "columns" that it reads, so a model predicts from joined rows without the data that it came from.

    Attributes:
        bottom: The task whose model each party has a copy of.
        top: What the active party does with the parties' outputs.
        cut_width: The width of those outputs under a trainable top.
        top_hidden: That top's hidden layers.
        sums_passive: Whether the active party reads only the sum of the others' outputs.
    """

    bottom: fj.Task
    top: Top
    cut_width: int
    top_hidden: Sequence[int]
    sums_passive: bool

    def as_task(self) -> fj.Task:
        """The whole as one model, with no exchange. Its bottoms already run on the fast kernels."""

        def outputs(model: fj.PyTree, batch: fj.Batch, key: fj.Key | None) -> tuple[jax.Array, ByParty]:
            params, state = _LAYOUT.split(model)
            messages, passive_state = self.messages(params, state, batch, key)
            outputs, active_state = self.outputs(params[ACTIVE], state, self.joined(messages), batch, key)
            return outputs, {ACTIVE: active_state, **passive_state}

        def loss(model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> fj.Forward:
            result, state = outputs(model, batch, key)
            return fj.Forward(self.losses(result, batch), state, result)

        def predict(model: fj.PyTree, batch: fj.Batch) -> jax.Array:
            return outputs(model, batch, None)[0]

        def metrics(model: fj.PyTree, batch: fj.Batch) -> dict[str, fj.PyTree]:
            return self.scores(predict(model, batch), batch)

        joint = fj.Task(self._init, loss, predict, metrics=metrics, layout=_LAYOUT, check=self.check)
        return dataclasses.replace(joint, convolution="native", kind=self.bottom.kind, pad_id=self.bottom.pad_id)

    def messages(
        self, params: ByParty, state: ByParty, batch: fj.Batch, key: fj.Key | None
    ) -> tuple[list[jax.Array], ByParty]:
        """Each passive party's output, and their next states."""
        results = {party: self._output(party, params[party], state, batch, key) for party in passive(state)}
        return [output for output, _ in results.values()], {party: new for party, (_, new) in results.items()}

    def joined(self, messages: list[jax.Array]) -> list[jax.Array]:
        """What the active party reads of the messages."""
        return [sum(messages[1:], messages[0])] if self.sums_passive and messages else messages

    def outputs(
        self, params: fj.PyTree, state: ByParty, received: list[jax.Array], batch: fj.Batch, key: fj.Key | None
    ) -> tuple[jax.Array, fj.PyTree]:
        """The predictions, from the active party's `params` and what it `received`, and its next state."""
        own_state = state[ACTIVE]
        if "columns" in own_state:
            own, own_state = self._output(ACTIVE, params, state, batch, key)
            received = [own, *received]
        if self.top == "sum":
            return sum(received[1:], received[0]), own_state
        top = MLP(len(params["top"]["head"]["bias"]), self.top_hidden)
        inputs = nn.relu(jnp.concatenate(received, axis=1))
        return jnp.asarray(top.apply({"params": params["top"]}, inputs)), own_state

    def scores(self, outputs: jax.Array, batch: fj.Batch) -> dict[str, fj.PyTree]:
        assert self.bottom.criterion is not None
        return self.bottom.criterion(outputs, batch)

    def losses(self, outputs: jax.Array, batch: fj.Batch) -> jax.Array:
        losses = self.scores(outputs, batch)["loss"]
        return losses.values if isinstance(losses, fj.Weighted) else losses

    def _output(
        self, party: str, params: fj.PyTree, states: ByParty, batch: fj.Batch, key: fj.Key | None
    ) -> tuple[jax.Array, fj.PyTree]:
        task = self.bottom
        state = states[party]
        model = task.layout.join(params["bottom"], state.get("bottom"))
        batch = seen_by(state["columns"], batch)
        if key is None:
            result = task.infer("predict" if self.top == "sum" else "features", model, batch)
        else:
            index = [ACTIVE, *passive(states)].index(party)
            forward = task.forward(model, batch, fj.derive(key, fj.Purpose.CLIENTS, index))
            result = trees.widen(forward.outputs if self.top == "sum" else forward.features)
            state = state if forward.model_state is None else {**state, "bottom": forward.model_state}
        result = result.reshape(len(result), -1)
        if self.top == "trainable":
            return jnp.asarray(nn.Dense(self.cut_width).apply({"params": params["cut"]}, result)), state
        has_bias = party == (ACTIVE if "columns" in states[ACTIVE] else passive(states)[0])
        return result if has_bias else result - self._bias(model, batch), state

    def _bias(self, model: fj.PyTree, batch: fj.Batch) -> jax.Array:
        """What the head makes of no features. Every party but one takes it off, or the sum would have a bias each."""
        features = self.bottom.shapes_of("features", model, batch)
        nothing = jnp.zeros((1, *features.shape[1:]), features.dtype)
        return self.bottom.from_features(model, nothing, batch).reshape(1, -1)

    def _init(self, key: fj.Key, sample: fj.Batch) -> fj.PyTree:
        task = self.bottom
        params: ByParty = {ACTIVE: {}}
        state: ByParty = {ACTIVE: {}}
        for index, columns in enumerate(holdings(sample)):
            if not len(columns):
                continue
            party = f"party_{index}"
            own = seen_by(columns, sample)
            model = task.init(fj.derive(key, fj.Purpose.CLIENTS, index), own)
            weights, untrained = task.layout.split(model)
            params[party] = {"bottom": weights}
            state[party] = {"columns": jnp.asarray(columns, jnp.int32)}
            if untrained is not None:
                state[party]["bottom"] = untrained
            if self.top == "trainable":
                features = jnp.zeros((1, task.shapes_of("features", model, own).size))
                cut = nn.Dense(self.cut_width).init(fj.derive(key, fj.Purpose.MODEL, index), features)
                params[party]["cut"] = cut["params"]
        if self.top == "trainable":
            others = len(passive(state))
            inputs = ("columns" in state[ACTIVE]) + (min(others, 1) if self.sums_passive else others)
            top = MLP(task.shapes_of("predict", model, own).size, self.top_hidden)
            joined = jnp.zeros((1, inputs * self.cut_width))
            params[ACTIVE]["top"] = top.init(fj.derive(key, fj.Purpose.SERVER), joined)["params"]
        return _LAYOUT.join(params, state)

    def check(self, task: fj.Task, data: fj.FederatedData) -> None:
        require_parties(data)

        def outputs(key: fj.Key) -> list[jax.Array]:
            views = [seen_by(columns, data.sample()) for columns in holdings(data.sample()) if len(columns)]
            return [self.bottom.infer("predict", self.bottom.init(key, view), view) for view in views]

        try:
            shapes = {each.shape[1:] for each in jax.eval_shape(outputs, jax.random.key(0))}
        except TypeError as error:
            raise fj.UsageError(
                "Each party runs the model on its own columns, and this one does not fit them. Use a module that "
                f"takes its width from its inputs, as flax.linen's do. ({error})"
            ) from None
        if len(shapes) > 1 or len(min(shapes)) > 1:
            raise fj.UsageError(
                f"Vertical training needs a model with one row of outputs an example; got {min(shapes)}."
            )
        if self.bottom.check is not None:
            self.bottom.check(task, data)


def seen_by(columns: ArrayLike, batch: fj.Batch) -> fj.Batch:
    """The batch with only some columns of its inputs."""
    return {**batch, "x": jnp.take(batch["x"], columns, column_axis(batch["x"]), mode="clip")}
