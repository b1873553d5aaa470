"""The cut between a network's body and its head. The features are the input of the head's first layer."""

import jax
from jax.extend.core import get_opaque_trace_state

from fedjax_lib.core.base.types import Key, PyTree
from fedjax_lib.core.tasks.network import Adapter, Visit
from fedjax_lib.errors import UsageError, unknown


class Cut:
    """A network, cut before the layer named `head`: by default one called "head", or else the last dense layer."""

    def __init__(self, network: Adapter, head: str | None) -> None:
        self._network = network
        self._given = head
        self._layers: dict[str, bool] | None = None

    def forward(
        self, model: PyTree, x: PyTree, mask: jax.Array | None, key: Key | None
    ) -> tuple[PyTree, PyTree, PyTree]:
        """The outputs, the next model state, and the features, which are None if there is no head."""
        head = self._find(model, x)
        features = []

        def record(visit: Visit) -> PyTree:
            if visit.layer == head:
                features.append(visit.inputs)
            return visit.inputs

        outputs, model_state = self._network.apply(model, x, mask, key, record)
        return outputs, model_state, features[-1] if features else None

    def features(self, model: PyTree, x: PyTree, mask: jax.Array | None) -> PyTree:
        self._require(model, x)
        return self.forward(model, x, mask, None)[2]

    def head(self, model: PyTree, features: PyTree, x: PyTree) -> PyTree:
        """The outputs for `features`. The body runs on `x` only while tracing: nothing reads its result."""
        head = self._require(model, x)
        return self._network.apply(model, x, None, None, lambda at: features if at.layer == head else at.inputs)[0]

    def _require(self, model: PyTree, x: PyTree) -> str:
        if (head := self._find(model, x)) is None:
            raise UsageError(
                "This needs the model's features, and it has no dense layer to take as its head. Name the head's "
                f"first layer, as in fj.classification(module, head=NAME). Its layers: {', '.join(self._layers or ())}."
            )
        return head

    def _find(self, model: PyTree, x: PyTree) -> str | None:
        if self._layers is None:
            self._layers = self._list_layers(model, x)
        if self._given is not None and self._given not in self._layers:
            raise unknown("head layer", self._given, self._layers)
        dense = [layer for layer, is_dense in self._layers.items() if is_dense]
        return self._given or ("head" if "head" in self._layers else dense[-1] if dense else None)

    def _list_layers(self, model: PyTree, x: PyTree) -> dict[str, bool]:
        """Whether each layer is dense, in the order of their calls."""
        layers = {}

        def run(model: PyTree, x: PyTree) -> None:
            outermost = get_opaque_trace_state()

            def note(visit: Visit) -> PyTree:
                if get_opaque_trace_state() == outermost:  # No value can be taken out of a scan or a remat.
                    layers[visit.layer] = visit.is_dense
                return visit.inputs

            self._network.apply(model, x, None, None, note)

        jax.eval_shape(run, model, x)
        return layers
