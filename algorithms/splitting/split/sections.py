"""A traced loss, cut into the sections that a client and a server run in turn.

Sections with even numbers are the client's. An operation that meets no data, such as drawing a dropout mask, belongs
to none: whoever needs it runs it.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

import fedjax_lib as fj
from fedjax_lib import filters, trees
from fedjax_lib.core.kernels.rewrite import Values, needed
from fedjax_lib.core.tasks.layers import Anatomy, Leaf

CLIENT = 0
SERVER = 1
Places = dict[Var, int]
"""The section that makes each value which depends on the examples."""


class Section(NamedTuple):
    """One party's stretch of the forward pass. Of its inputs, the other party sends those that are `received`."""

    party: int
    equations: list[JaxprEqn]
    inputs: list[Var]
    received: list[Var]
    outputs: list[Var]

    def run(self, values: dict[Var, jax.Array]) -> dict[Var, jax.Array]:
        own = Values({variable: values[variable] for variable in self.inputs})
        own.run(self.equations)
        return {variable: own[variable] for variable in self.outputs}


class Division(NamedTuple):
    """A traced loss, its sections, and the values in it that have a gradient."""

    traced: ClosedJaxpr
    results: fj.PyTree
    sections: list[Section]
    learned: set[Var]

    def run(self, *arguments: fj.PyTree) -> fj.PyTree:
        """The loss, section by section. Its derivative passes each message's gradient back the same way."""
        jaxpr = self.traced.jaxpr
        given = [*self.traced.consts, *jax.tree.leaves(arguments)]
        values = Values(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))
        for section in self.sections:
            values.update(section.run(values))
        values.run(needed(jaxpr.eqns, [result for result in _variables(jaxpr.outvars) if result not in values]))
        return jax.tree.unflatten(jax.tree.structure(self.results), map(values.read, jaxpr.outvars))


@dataclasses.dataclass(frozen=True)
class Cutting:
    """Which arrays of a task's model are the client's, and whether it keeps the labels."""

    task: fj.Task
    client_part: filters.Filter
    u_shaped: bool

    def in_sections(self) -> fj.Task:
        """The task whose loss runs section by section."""

        def loss(model: fj.PyTree, batch: fj.Batch, key: fj.Key) -> jax.Array | fj.Forward:
            parts = self.task.split(model)
            return self.divide(self.task.loss, parts, batch, key).run(parts, batch, key)

        return dataclasses.replace(self.task, loss=loss)

    def divide(self, loss: Callable[..., fj.PyTree], model: fj.Model, batch: fj.Batch, key: fj.Key) -> Division:
        """Trace `loss` and cut it. Only the arguments' shapes matter."""
        trace = jax.make_jaxpr(lambda model, batch, key: loss(self.task.join(model), batch, key), return_shape=True)
        traced, results = trace(model, batch, key)
        jaxpr = traced.jaxpr
        anatomy = Anatomy(self.task, model, batch)
        equations = needed(jaxpr.eqns, jaxpr.outvars)
        chosen = self.client_part.choose(anatomy)
        leaves: dict[Var, Leaf] = dict(zip(jaxpr.invars, anatomy.leaves, strict=False))
        fields = jax.tree.unflatten(jax.tree.structure(batch), jaxpr.invars[len(leaves) : -1])
        del fields["mask"]  # Padding is the simulator's.
        labels = jax.tree.leaves(fields.pop("y", None)) if self.u_shaped else []
        owners = {variable: {CLIENT if leaf in chosen else SERVER} for variable, leaf in leaves.items()}
        owners |= {variable: {CLIENT} for variable in labels}

        count = 2 + self.u_shaped
        learned = _learned(equations, [v for v, leaf in leaves.items() if leaf.trained])
        places = _place(equations, jax.tree.leaves(fields), owners, count)
        sections = [_section(index, equations, jaxpr.outvars, places) for index in range(count)] if places else []
        if not sections or learned.isdisjoint(sections[SERVER].received):
            layers = "; ".join(", ".join(sorted({leaf.owner or leaf.path for leaf in each})) for each in anatomy.layers)
            raise fj.UsageError(
                f"client_part must be the first layers of the model{', and any last ones,' * self.u_shaped} and leave "
                f"the server those that follow. A loop or a remat cannot be cut. The layers: {layers}."
            )
        return Division(traced, results, sections, learned)


def _place(equations: list[JaxprEqn], examples: list[Var], owners: dict[Var, set[int]], count: int) -> Places | None:
    """Give each operation its section, or None if they cannot be cut so. What has an owner never travels."""
    places = dict.fromkeys(examples, 0)
    owners = dict(owners)
    flow = []
    bound = set[Var]()
    for equation in equations:
        inputs = _variables(equation.invars)
        parties = set().union(*(owners.get(variable, ()) for variable in inputs))
        if places.keys().isdisjoint(inputs):
            owners |= dict.fromkeys(equation.outvars, parties)
            continue
        earliest = max(places.get(variable, 0) for variable in inputs)
        if (place := next((index for index in range(earliest, count) if parties <= {index % 2}), None)) is None:
            return None
        places |= dict.fromkeys(equation.outvars, place)
        flow.append(equation)
        bound.update(equation.outvars if parties else ())
    if not any(places[variable] == SERVER for variable in bound):
        return None
    if count > 2:  # What the server does not wait for can wait for the server.
        early = {id(equation) for equation in needed(flow, [v for v, place in places.items() if place == SERVER])}
        places |= {variable: 2 for equation in flow if id(equation) not in early for variable in equation.outvars}
    for index in range(count - 1):
        places = _at_the_narrowest(index, flow, bound, places)
    return places


def _at_the_narrowest(index: int, flow: list[JaxprEqn], bound: set[Var], places: Places) -> Places:
    """End a section where the least travels: after pooling, say, but before the other party's normalisation."""
    own = [equation for equation in flow if places[equation.outvars[0]] == index]
    choices = [places]
    for equation in itertools.takewhile(lambda equation: bound.isdisjoint(equation.outvars), reversed(own)):
        choices.append(choices[-1] | dict.fromkeys(equation.outvars, index + 1))
    return min(choices, key=lambda places: trees.size_in_bytes([variable.aval for variable in _sent(flow, places)]))


def _sent(flow: list[JaxprEqn], places: Places) -> list[Var]:
    """The values that the operations of `flow` get from the other party."""
    return _variables(
        variable
        for equation in flow
        for variable in _variables(equation.invars)
        if variable in places and (places[equation.outvars[0]] - places[variable]) % 2
    )


def _section(index: int, equations: list[JaxprEqn], results: Sequence[object], places: Places) -> Section:
    flow = [equation for equation in equations if places.get(equation.outvars[0]) == index]
    later = [equation for equation in equations if places.get(equation.outvars[0], 0) > index]
    wanted = {*_variables(results), *(variable for equation in later for variable in _variables(equation.invars))}
    outputs = [variable for equation in flow for variable in equation.outvars if variable in wanted]
    own = needed([equation for equation in equations if places.get(equation.outvars[0], index) == index], outputs)
    made = {variable for equation in own for variable in equation.outvars}
    inputs = [variable for variable in _variables(a for each in own for a in each.invars) if variable not in made]
    return Section(index % 2, own, inputs, _sent(flow, places), outputs)


def _learned(equations: list[JaxprEqn], params: list[Var]) -> set[Var]:
    learned = set(params)
    for equation in equations:
        if not learned.isdisjoint(_variables(equation.invars)):
            learned.update(variable for variable in equation.outvars if trees.is_float(variable.aval))
    return learned


def _variables(atoms: Iterable[object]) -> list[Var]:
    """Each once, in order, and without the literals."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))
