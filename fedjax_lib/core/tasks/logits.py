"""Whether a classifier's outputs are logits, as far as its last operations show."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var, jaxprs_in_params

from fedjax_lib.errors import UsageError

# Operations after which a probability is still one: changes of shape or type, dropout and means.
_KEEPING = frozenset({
    "broadcast_in_dim", "convert_element_type", "copy", "gather", "reduce_max", "reduce_sum", "reshape", "select_n",
    "slice", "squeeze", "transpose",
})  # fmt: skip
# Operations that make one of several, or of one and constants: ensembles, mixtures, clipping and smoothing.
_MIXING = frozenset({"add", "clamp", "concatenate", "dot_general", "max", "min", "mul"})
_CALLS = frozenset({"jit", "custom_jvp_call", "custom_vjp_call", "remat2"})
_SQUASHING = {"logistic": "a sigmoid", "hard_sigmoid": "a sigmoid", "exp": "an exponential"}
# These are sound over several classes, but a single logit must be free to take either sign.
_ONE_SIDED = {name: f"a {name}" for name in ("log_sigmoid", "log_softmax", "relu", "softplus")}


def require_logits(jaxpr: Any, each_alone: bool = False) -> None:
    """Refuse a traced classifier whose outputs are probabilities, or can only ever choose one class.

    With `each_alone`, every output is the logit of a label of its own.
    """
    (outputs,) = jaxpr.outvars
    single = each_alone or outputs.aval.ndim < 2 or outputs.aval.shape[-1] == 1
    if ending := _Value.last(jaxpr, 0).ending(_SQUASHING | _ONE_SIDED if single else _SQUASHING):
        raise UsageError(
            f"The model ends in {ending}, and its outputs are read as logits, to which the sigmoid or the softmax is "
            "still to be applied. Remove that last activation."
        )


class _Value(NamedTuple):
    """A value in a traced function, with the operation that makes each of that function's, and its arguments."""

    atom: Any
    makers: dict[Var, Any]
    arguments: dict[Var, "_Value"]

    @classmethod
    def last(cls, jaxpr: Any, index: int, arguments: Sequence["_Value"] = ()) -> "_Value":
        makers = {result: equation for equation in jaxpr.eqns for result in equation.outvars}
        return cls(jaxpr.outvars[index], makers, dict(zip(jaxpr.invars, arguments, strict=False)))

    def ending(self, sought: dict[str, str]) -> str | None:
        """The description of the activation that makes this value, if it is among those `sought`."""
        if not isinstance(self.atom, Var):
            return None
        if self.atom in self.arguments:
            return self.arguments[self.atom].ending(sought)
        if (equation := self.makers.get(self.atom)) is None:
            return None
        name = equation.primitive.name
        operands = [self._replace(atom=atom) for atom in equation.invars]
        if name in _CALLS:
            inner = self.last(next(jaxprs_in_params(equation.params)), equation.outvars.index(self.atom), operands)
            return sought.get(equation.params.get("name")) or inner.ending(sought)
        if name == "div":
            return _quotient(operands[0], operands[1], sought)
        if name in _KEEPING:
            return next(filter(None, (operand.ending(sought) for operand in operands)), None)
        if name == "log" and "log_sigmoid" in sought:
            return operands[0].ending(_SQUASHING) and "the logarithm of a probability"
        if name in _MIXING or (name == "sub" and operands[0].is_constant):
            varying = [operand for operand in operands if not operand.is_constant]
            first = varying[0].ending(_SQUASHING) if varying else None
            return first if first and all(operand.ending(_SQUASHING) for operand in varying[1:]) else None
        return sought.get(name)

    @property
    def is_constant(self) -> bool:
        """Whether it is a plain number of the code, perhaps in another shape or type."""
        if not isinstance(self.atom, Var):
            return True
        if self.atom in self.arguments:
            return self.arguments[self.atom].is_constant
        maker = self.makers.get(self.atom)
        is_copy = maker is not None and maker.primitive.name in ("broadcast_in_dim", "convert_element_type")
        return is_copy and self._replace(atom=self.makers[self.atom].invars[0]).is_constant


def _quotient(above: _Value, below: _Value, sought: dict[str, str]) -> str | None:
    exponential = _SQUASHING["exp"]
    if (ending := above.ending(sought)) == exponential:
        return "a softmax"
    if not isinstance(above.atom, Var) and below.ending(sought) == exponential:
        return "a sigmoid"
    return ending
