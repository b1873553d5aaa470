"""Architectures of the DARTS search space: as text, chosen from a supernet's logits, and cut out of its weights."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from fedjax_lib.core.base.types import PyTree
from fedjax_lib.errors import UsageError

NONE = "none"
OPERATIONS = (NONE, "skip", "avg_pool", "max_pool", "conv_3", "sep_conv_3", "sep_conv_5", "dil_conv_3", "dil_conv_5")
POOLS = ("avg_pool", "max_pool")
"""These have no weights, so all edges that pool a node share one layer."""
KINDS = ("normal", "reducing")
LOGITS = "architecture"
"""The entry of a supernet's parameters that holds, by kind of cell and by operation, one logit an edge."""
INPUTS = 2
"""A cell's first nodes are the outputs of the two cells before it."""


class Edge(NamedTuple):
    """An operation that reads the node `source`, and adds to the node `target`."""

    source: int
    target: int
    operation: str

    @property
    def row(self) -> int:
        """Its place among a supernet's logits, which run by target and then by source."""
        return sum(range(INPUTS, self.target)) + self.source


@jax.tree_util.register_static
class Genotype(str):
    """An architecture, such as "normal: conv_3(0)+skip(1) conv_3(2)+max_pool(0); reducing: ...".

    Each kind of cell lists its inner nodes. A node is a sum of operations on earlier nodes, and 0 and 1 are the inputs.
    """

    def edges(self, kind: str) -> list[Edge]:
        cells = {name.strip(): nodes for name, _, nodes in (part.partition(":") for part in self.split(";"))}
        if not cells.get(kind, "").strip() or not set(cells) <= set(KINDS):
            raise UsageError(
                f'genotype must describe the {kind} cell, as in "{kind}: conv_3(0)+skip(1)"; got {self!r}.'
            )
        nodes = enumerate(re.sub(r"\s*\+\s*", "+", cells[kind]).split(), start=INPUTS)
        return [_parse_edge(term, target) for target, node in nodes for term in node.split("+")]


def _parse_edge(term: str, target: int) -> Edge:
    match = re.fullmatch(r"(\w+)\((\d+)\)", term)
    if not match or match[1] not in OPERATIONS[1:] or int(match[2]) >= target:
        raise UsageError(
            f"genotype has {term!r} in node {target}. Write OPERATION(NODE), with a node below {target} and one of: "
            f"{', '.join(OPERATIONS[1:])}."
        )
    return Edge(int(match[2]), target, match[1])


def derive_genotype(logits: Mapping[str, Mapping[str, ArrayLike]]) -> Genotype:
    """Each node keeps its two strongest edges. An edge is as strong as its likeliest operation other than "none".

    Ties go to the earlier node, and to the earlier of `OPERATIONS`.
    """
    return Genotype("; ".join(f"{kind}: {_derive_cell(logits[kind])}" for kind in KINDS if kind in logits))


def _derive_cell(logits: Mapping[str, ArrayLike]) -> str:
    names = [name for name in OPERATIONS if name in logits]
    table = np.stack([np.asarray(logits[name], np.float64) for name in names], axis=1)
    log_weights = table - np.logaddexp.reduce(table, axis=1, keepdims=True)
    log_weights[:, np.equal(names, NONE)] = -np.inf
    nodes = []
    for target in range(INPUTS, INPUTS + _inner_nodes(len(table))):
        incoming = log_weights[Edge(0, target, NONE).row :][:target]
        sources = sorted(np.argsort(-incoming.max(axis=1), kind="stable")[:2])
        nodes.append("+".join(f"{names[incoming[source].argmax()]}({source})" for source in sources))
    return " ".join(nodes)


def _inner_nodes(edges: int) -> int:
    """Solve `edges = nodes (nodes + 3) / 2`."""
    return (math.isqrt(9 + 8 * edges) - 3) // 2


def bundles(edges: list[Edge]) -> dict[str, list[Edge]]:
    """The edges that share a source and an operation, and so run as one wide layer, by that layer's name."""
    layers: dict[str, list[Edge]] = {}
    for edge in sorted(edges):
        layers.setdefault(f"{edge.operation}_of_{edge.source}", []).append(edge)
    return layers


def prune(supernet: PyTree, genotype: str) -> PyTree:
    """The variables of one architecture, copied from a supernet's. They hold the genotype, so its module runs them."""
    genotype = Genotype(genotype)

    def prune_cell(kind: str, layers: PyTree) -> PyTree:
        edges = genotype.edges(kind)
        kept = {name: layer for name, layer in layers.items() if name.startswith("input")}
        for name, bundle in bundles(edges).items():
            if name in layers and bundle[0].operation in POOLS:
                kept[name] = layers[name]
            elif name in layers:
                later_nodes = range(max(INPUTS, bundle[0].source + 1), edges[-1].target + 1)
                kept[name] = _take_copies(layers[name], len(later_nodes), [later_nodes.index(e.target) for e in bundle])
        return kept

    pruned = {
        collection: {
            name: prune_cell(kind, part) if (kind := name.partition("_")[0]) in KINDS else part
            for name, part in parts.items()
            if name != LOGITS
        }
        for collection, parts in supernet.items()
    }
    return {**pruned, "derived": {"genotype": genotype}}


def _take_copies(layer: PyTree, copies: int, chosen: list[int]) -> PyTree:
    """A wide layer's copies lie side by side on the last axis of each of its arrays."""

    def take(array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape[:-1], copies, -1)[..., chosen, :].reshape(*array.shape[:-1], -1)

    return jax.tree.map(take, layer)
