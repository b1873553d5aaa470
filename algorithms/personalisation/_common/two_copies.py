"""A classifier with a shared and a private copy of some layers, which run side by side and blend their activations.

The model is cut into layers in its traced form, so it may be any module or plain function. Both paths are always
written out, and the compiler drops whatever no output reads.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Var

import fedjax_lib as fj
from fedjax_lib import filters, parts, trees
from fedjax_lib.algorithms.distillation._common import cross_entropy, output_shape
from fedjax_lib.core.base.types import unset
from fedjax_lib.core.kernels.rewrite import Values, needed
from fedjax_lib.core.tasks.layers import Anatomy

Blend = Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
"""From a layer's results on the shared and on the private path to what each path goes on with."""
Penalty = Callable[[fj.Forward, fj.Forward, fj.Batch], jax.Array]
"""An addition to the loss, from the shared and the private path's passes: one number, or one an example."""

_FIRST_LOGIT = 0.5


@dataclasses.dataclass(frozen=True)
class Wiring:
    """How the copies are joined.

    Attributes:
        doubled: The layers that have a private copy.
        blends: `(layers, logits, key) ->` a blend for each layer. The key is None in inference.
        two_outputs: Whether the private path's output counts too, in the loss and in predictions.
        logits_shape: The shape of a layer's learned mixing logits, if it has any.
    """

    doubled: filters.Filter
    blends: Callable[[int, fj.PyTree, fj.Key | None], Sequence[Blend]]
    two_outputs: bool = True
    logits_shape: tuple[int, ...] | None = None


def below(cut: int) -> filters.Filter:
    """The layers before `cut`, which counts from the output if it is negative."""
    return filters.first(cut) if cut > 0 else ~filters.last(-cut)


def two_tops(cut: int) -> Wiring:
    """One base, under a shared and a private top."""

    def blends(layers: int, logits: None, key: fj.Key | None) -> list[Blend]:
        return [_only_shared if index in range(layers)[:cut] else _apart for index in range(layers)]

    return Wiring(~below(cut), blends)


def two_bases(cut: int) -> Wiring:
    """A shared and a private base, whose mean goes into one top."""

    def blends(layers: int, logits: None, key: fj.Key | None) -> list[Blend]:
        return [_mean if index in range(layers)[:cut][-1:] else _apart for index in range(layers)]

    return Wiring(below(cut), blends, two_outputs=False)


def _apart(shared: jax.Array, private: jax.Array) -> tuple[jax.Array, jax.Array]:
    return shared, private


def _only_shared(shared: jax.Array, private: jax.Array) -> tuple[jax.Array, jax.Array]:
    return shared, shared


def _mean(shared: jax.Array, private: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean = (shared + private) / 2
    return mean, mean


def two_copies(task: fj.Task, wiring: Wiring, penalty: Penalty | None = None) -> fj.Task:
    """The task of the doubled model, whose parameters and state have "shared" and "private" entries.

    The parameters also have the "mixing" logits. A model without private parameters is the shared path alone. The
    loss is the sum of the outputs' cross-entropies, and the prediction the log of their mean softmax.
    """
    task.require("predict")
    task.refuse_frozen_part("A model of two copies", "it blends the copies layer by layer")
    task.refuse_special_labels("A model of two copies")

    def init(key: fj.Key, batch: fj.Batch) -> fj.PyTree:
        shared, other = (task.split(task.init(each, batch)) for each in (key, fj.derive(key, fj.Purpose.PERSONAL)))
        anatomy = Anatomy(task, other, batch)
        private = parts.only(other, anatomy.mask(wiring.doubled.choose(anatomy)))
        params = {"shared": shared.params, "private": private.params}
        model_state = {"shared": shared.model_state, "private": private.model_state}
        shape = wiring.logits_shape
        return {**params, "mixing": shape and jnp.full((len(anatomy.layers), *shape), _FIRST_LOGIT)}, model_state

    def passes(model: fj.PyTree, batch: fj.Batch, key: fj.Key | None) -> list[fj.Forward]:
        """The shared path's, and then the private path's if the model has one."""

        def run(own: fj.Model, batch: fj.Batch) -> fj.PyTree:
            whole = task.join(own)
            if key is not None:
                return task.loss(whole, batch, key)
            assert task.predict is not None
            return fj.Forward(unset(), outputs=task.predict(whole, batch))

        def blends(layers: int) -> Sequence[Blend]:
            return wiring.blends(layers, model[0]["mixing"], None if key is None else fj.derive(key, fj.Purpose.METHOD))

        shared = _copy(model, "shared")
        private = _copy(model, "private")
        if not jax.tree.leaves(private.params):
            return [run(shared, batch)]
        return _side_by_side(run, Anatomy(task, shared, batch), parts.filled(private, shared), blends)

    def outputs_of(paths: list[fj.Forward]) -> list[jax.Array]:
        return [fj.as_logits(path.outputs) for path in paths[: 1 + wiring.two_outputs]]

    def loss(model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> fj.Forward:
        paths = passes(model, batch, key)
        model_state = dict(model[1])
        losses = jnp.asarray(sum(cross_entropy(logits, fj.labels_of(batch)) for logits in outputs_of(paths)))
        if penalty is not None and len(paths) == 2:
            losses += penalty(paths[0], paths[1], batch)
        for name, path in zip(("shared", "private"), paths, strict=False):
            if path.model_state is not None:
                model_state[name] = parts.within(path.model_state, model_state[name])
        return fj.Forward(losses, model_state, _pooled(outputs_of(paths)), paths[0].features)

    def predict(model: fj.PyTree, batch: fj.Batch) -> jax.Array:
        return _pooled(outputs_of(passes(model, batch, None)))

    def metrics(model: fj.PyTree, batch: fj.Batch) -> dict[str, jax.Array]:
        logits = predict(model, batch)
        labels = fj.labels_of(batch)
        return {"loss": cross_entropy(logits, labels), "accuracy": (logits.argmax(axis=-1) == labels).astype(float)}

    def check(_: fj.Task, data: fj.FederatedData) -> None:
        if task.check is not None:
            task.check(task, data)
        output_shape([task], data.sample())

    return fj.Task(
        init, loss, predict, metrics=metrics, augment=task.augment, layout=fj.PARAMS_AND_STATE, check=check,
        convolution=task.convolution, compute_dtype=task.compute_dtype, kind=task.kind,
    )  # fmt: skip


def keeping_the_private_copy(method: fj.Method, new_client_work: fj.Work | None) -> fj.Method:
    """`method`, for a task of `two_copies`. Its global model is the shared path."""
    private = filters.where(lambda leaf: leaf.path.partition("/")[0] == "private")
    return fj.keeping_private(method, private, new_client_work).extend(global_model=method.global_model)


def _side_by_side(
    run: Callable[[fj.PyTree, fj.Batch], fj.Forward],
    shared: Anatomy,
    other: fj.PyTree,
    blends: Callable[[int], Sequence[Blend]],
) -> list[fj.Forward]:
    """`run` on two models at once. After each layer, whatever the outputs still depend on is blended."""
    batch = shared.sample
    traced, shapes = jax.make_jaxpr(run, return_shape=True)(shared.model, batch)
    jaxpr = traced.jaxpr
    structure = jax.tree.structure(shapes)
    output = jax.tree.unflatten(structure, jaxpr.outvars).outputs
    layers = shared.divide(jaxpr)
    paths = [
        Values(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *jax.tree.leaves((model, batch))], strict=True))
        for model in (shared.model, other)
    ]
    activations = set[Var]()
    for index, (layer, blend) in enumerate(zip(layers, blends(len(layers)), strict=True)):
        for path in paths:
            path.run(layer.equations)
        activations |= layer.activations
        ahead = needed([equation for later in layers[index + 1 :] for equation in later.equations], [output])
        read = [output, *(atom for equation in ahead for atom in equation.invars if isinstance(atom, Var))]
        for variable in dict.fromkeys(read):
            if variable in activations and trees.is_float(variable.aval):
                pair = paths[0][variable], paths[1][variable]
                paths[0][variable], paths[1][variable] = trees.cast_like(blend(*pair), pair)
    return [jax.tree.unflatten(structure, [path.read(atom) for atom in jaxpr.outvars]) for path in paths]


def _pooled(logits: list[jax.Array]) -> jax.Array:
    return logits[0] if len(logits) == 1 else jnp.logaddexp(*map(jax.nn.log_softmax, logits)) - jnp.log(2)


def _copy(model: fj.PyTree, name: str) -> fj.Model:
    return fj.Model(*(part[name] for part in model))
