"""What a cut costs: the bytes that cross it, and the arithmetic on each side."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Var, jaxprs_in_params
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

import fedjax_lib as fj
from fedjax_lib import parts, trees
from fedjax_lib.algorithms.splitting.split.sections import CLIENT, SERVER, Cutting, Division, Section


class CutCosts(NamedTuple):
    """What follows from a cut.

    Attributes:
        at_server: The model, with True for the server's arrays.
        client_bytes: The size of the client's part of the model.
        server_bytes: The size of the rest.
        up: The bytes that go to the server each time that an example is trained on.
        down: Those that come back.
        client_flops_share: The client's share of a step's matrix products and convolutions, forward and backward.
    """

    at_server: fj.Model
    client_bytes: int
    server_bytes: int
    up: int
    down: int
    client_flops_share: float

    def count_traffic(self, round: fj.Round) -> None:
        """Padding does not travel, and a client that drops out only receives its part."""
        cohort = round.cohort
        members = round.members
        examples = cohort.work.examples_in(members.steps, cohort.data.train, cohort.data.train.size_of(cohort.clients))
        round.transmit("down", self.client_bytes, members.asked)
        round.transmit("down", self.down, examples)
        round.transmit("up", self.client_bytes, members.responds)
        round.transmit("up", self.up, examples)

    def figures(self) -> dict[str, float]:
        return {
            "client_flops_share": self.client_flops_share,
            "break_even_examples": 2 * self.server_bytes / (self.up + self.down),
        }


class Pricing:
    """The `CutCosts` of a cutting on some data. They are worked out once for each shape of example."""

    def __init__(self, cutting: Cutting) -> None:
        self._of_shapes = functools.cache(functools.partial(_costs, cutting))

    def __call__(self, data: fj.FederatedData) -> CutCosts:
        leaves, structure = jax.tree.flatten(jax.eval_shape(data.sample))
        return self._of_shapes(structure, *((leaf.shape[1:], leaf.dtype) for leaf in leaves))


def _costs(cutting: Cutting, structure: PyTreeDef, *columns: tuple[tuple[int, ...], DTypeLike]) -> CutCosts:
    task = dataclasses.replace(cutting.task, convolution="native")
    key = jax.eval_shape(jax.random.key, 0)
    pair, four = (
        structure.unflatten([jax.ShapeDtypeStruct((rows, *shape), dtype) for shape, dtype in columns])
        for rows in (2, 4)
    )
    model = jax.eval_shape(lambda *inputs: task.split(task.init(*inputs)), key, pair)
    division, doubled = (
        cutting.divide(lambda *inputs: task.forward(*inputs).losses, model, batch, key) for batch in (pair, four)
    )
    up, down = (_bytes_to(party, division) for party in (SERVER, CLIENT))
    if (_bytes_to(SERVER, doubled), _bytes_to(CLIENT, doubled)) != (2 * up, 2 * down):
        raise fj.UsageError("client_part cuts the model where it mixes the examples of a batch. Cut it elsewhere.")
    at_server = (~cutting.client_part).mask(task, model, pair)
    server_bytes = trees.size_in_bytes(parts.only(model, at_server))
    flops = [_training_flops(section, division.learned) for section in division.sections]
    share = sum(flops[CLIENT::2]) / (sum(flops) or 1)
    return CutCosts(at_server, trees.size_in_bytes(model) - server_bytes, server_bytes, up // 2, down // 2, share)


def _bytes_to(party: int, division: Division) -> int:
    """The values that it receives, and the gradients of those that it sent."""
    values = [
        variable.aval
        for section in division.sections
        for variable in section.received
        if section.party == party or variable in division.learned
    ]
    return trees.size_in_bytes(values)


def _training_flops(section: Section, learned: set[Var]) -> float:
    def both_passes(inputs: list[jax.Array]) -> fj.PyTree:
        values = dict(zip(section.inputs, inputs, strict=True))
        moving = [variable for variable in section.inputs if variable in learned]

        def forward(*moved: jax.Array) -> list[jax.Array]:
            outputs = section.run(values | dict(zip(moving, moved, strict=True)))
            return [value for variable, value in outputs.items() if variable in learned]

        outputs, backward = jax.vjp(forward, *(values[variable] for variable in moving))
        return backward(outputs)

    types: list[Any] = [variable.aval for variable in section.inputs]
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype, weak_type=each.weak_type) for each in types]
    return _flops(jax.make_jaxpr(both_passes)(shapes).eqns)


def _flops(equations: Iterable[Any]) -> float:
    """Two for each multiplication in a product. XLA's own estimate would count the body of a loop only once."""
    total = 0.0
    for equation in equations:
        params = equation.params
        if equation.primitive.name == "dot_general":
            summed = (equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
            total += 2 * equation.outvars[0].aval.size * math.prod(summed)
        elif equation.primitive.name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            window = kernel.size / kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            total += 2 * equation.outvars[0].aval.size * window / math.prod(params["lhs_dilation"])
        else:
            total += sum(params.get("length", 1) * _flops(inner.eqns) for inner in jaxprs_in_params(params))
    return total
