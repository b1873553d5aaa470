"""What a program that XLA compiled for a GPU does, read from its text.

These are counts, not times. Caches are ignored, and a library's kernel is one launch that reads its operands once.
"""

import collections
import math
import re
from typing import NamedTuple

_NO_KERNEL = {
    "after-all",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "partition-id",
    "tuple",
}
_TRIPS_OVER_THE_NETWORK = {
    "all-gather": 1,
    "all-reduce": 2,
    "all-to-all": 1,
    "collective-permute": 1,
    "reduce-scatter": 1,
}


class Instruction(NamedTuple):
    result: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self):
        total = 0
        for kind, bits, shape in re.findall(r"\b(pred|[a-z]+(\d+))\[([\d,]*)\]", self.result):
            total += (1 if kind == "pred" else int(bits) // 8) * math.prod(map(int, re.findall(r"\d+", shape)))
        return total

    def callees(self, attribute):
        found = re.search(rf"\b{attribute}=(\{{.*?\}}|\S+)", self.attributes)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []

    @property
    def turns(self):
        """Of a loop. None if the host must fetch its condition."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.attributes)
        return found and int(found[1])


class Module:
    def __init__(self, text):
        self.computations = {}
        for block in re.finditer(r"^(ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
            lines = re.findall(r"%([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", block[3])
            self.computations[block[2]] = {
                name: Instruction(result, opcode, re.findall(r"%([\w.-]+)", operands), attributes)
                for name, result, opcode, operands, attributes in lines
            }
            if block[1]:
                self.entry = block[2]

    def per_round(self, steps=1):
        """The "launches", "bytes", "waits" and "network_bytes" in one turn of the costliest outer loop.

        A loop of unknown length is taken to turn as often as `steps` need, with its own costliest loop in each turn.
        """
        rounds = (self._counts(*loop.callees("body"), steps) for loop in self._loops(self.entry))
        return max(rounds, key=lambda counts: counts["bytes"])

    def unordered_float_scatters(self):
        """Those whose result may depend on the order of a GPU's threads."""
        return [
            each.result
            for body in self.computations.values()
            for each in body.values()
            if each.opcode in ("scatter", "select-and-scatter") and re.match(r"\(?b?f\d", each.result)
            if "unique_indices=true" not in each.attributes
        ]

    def _loops(self, name):
        return [each for each in self.computations[name].values() if each.opcode == "while"]

    def _counts(self, name, steps):
        body = self.computations[name]
        total = collections.Counter()
        for each in body.values():
            if each.opcode == "while":
                turns = each.turns or -(-steps // self._inner_turns(each))
                inner = self._counts(*each.callees("body"), steps)
                total.update(
                    {what: turns * count for what, count in inner.items()}, waits=0 if each.turns else turns + 1
                )
            elif each.opcode in ("call", "conditional"):
                callees = each.callees("to_apply") + each.callees("branch_computations")
                callees += each.callees("true_computation") + each.callees("false_computation")
                total.update(
                    max((self._counts(callee, steps) for callee in callees), key=lambda counts: counts["bytes"])
                )
            elif each.opcode not in _NO_KERNEL and not each.opcode.endswith("-done"):
                total.update(self._kernel(each, body))
        return total

    def _inner_turns(self, loop):
        loops = self._loops(*loop.callees("body"))
        costliest = max(loops, key=lambda each: self._counts(*each.callees("body"), 1)["bytes"], default=None)
        return (costliest and costliest.turns) or 1

    def _kernel(self, kernel, body):
        within = [each for callee in kernel.callees("calls") for each in self.computations[callee].values()] or [kernel]
        opcodes = {each.opcode.removesuffix("-start") for each in within}
        read = [body[x].bytes for x in kernel.operands]
        if opcodes & {"gather", "dynamic-slice"}:  # It reads no more of an operand than it writes.
            read = [min(size, kernel.bytes) for size in read]
        trips = max((_TRIPS_OVER_THE_NETWORK.get(opcode, 0) for opcode in opcodes), default=0)
        return {"launches": 1, "bytes": kernel.bytes + sum(read), "network_bytes": trips * sum(read)}
