"""What a round keeps until it commits: its counts and metrics, whether it counts, and the clients' next memory."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from fedjax_lib.core.base import trees
from fedjax_lib.core.base.indexing import add_at
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import PyTree, Record, Scalar, static
from fedjax_lib.core.data import NOBODY, FederatedData
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.placement.devices import Execution
from fedjax_lib.core.placement.map_clients import Results, map_clients, store
from fedjax_lib.errors import UsageError

Table = dict[str, PyTree]


class Summary(Record):
    """What some exchanges come to. Summaries add up.

    Attributes:
        counts: Replies, faults, steps, bytes and whatever the method records.
        means: The replies' metrics, averaged over their examples.
        examples: The number of those examples.
        members: The sums of each member's records, with one row a place in the round's cohort.
        accepted: Whether all that the round requires holds.
        all_rejected: Whether a question that it requires got only answers that are not finite.
    """

    counts: dict[str, Any] = dataclasses.field(default_factory=dict)
    means: dict[str, Scalar] = dataclasses.field(default_factory=dict)
    examples: jax.Array | int = 0
    members: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    accepted: jax.Array | bool = True
    all_rejected: jax.Array | bool = False

    def plus(self, other: "Summary") -> "Summary":
        examples = self.examples + other.examples
        means = self.means | other.means
        for name in sorted(self.means.keys() & other.means.keys()):
            # Without examples the later one holds: a figure of the server's, such as a clipping bound, needs none.
            share = jnp.where(examples > 0, trees.safe_divide(other.examples, examples), 1)
            means[name] = self.means[name] + share * (other.means[name] - self.means[name])
        return Summary(
            counts=_added(self.counts, other.counts),
            means=means,
            examples=examples,
            members=_added(self.members, other.members),
            accepted=self.accepted & other.accepted,
            all_rejected=self.all_rejected | other.all_rejected,
        )


class Write(Record):
    """Rows for some entries of the clients' table, or of one architecture's part of it, and whose they are."""

    rows: tuple[jax.Array, Table]
    clients: jax.Array
    usable: jax.Array
    execution: Execution = static()
    architecture: int | None = static(default=None)


@dataclasses.dataclass
class Accounts:
    """The part of a round that changes as it is traced.

    Memory waits in `writes`, so that one masked write at the end decides whether it is kept, and the table is never
    copied. Only a loop writes at once, and first saves the rows that it may change in `undo`.

    Attributes:
        cohort: The round's.
        table: The clients' memory.
        uplink: The server's state for the uplink's transforms, if they have any.
        is_nested: Whether they are those of one branch, or of one turn of a loop.
        exchanges: How many were traced.
        trace: That in which they were opened, and out of which their values must not escape.
    """

    cohort: Cohort
    table: Table
    uplink: dict[str, PyTree] | None
    is_nested: bool = False
    exchanges: int = 0
    is_committed: bool = False
    summary: Summary = dataclasses.field(default_factory=Summary)
    writes: list[Write] = dataclasses.field(default_factory=list)
    undo: list[Write] = dataclasses.field(default_factory=list)
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)

    def add(self, summary: Summary) -> None:
        if self.trace != get_opaque_trace_state():
            raise UsageError(
                "The hook play uses its round within a loop, a branch or another transformation. Use round.repeat, "
                "round.when or round.switch, and there the round that they give."
            )
        self.summary = self.summary.plus(summary)

    def member_sums(self, inbox: Inbox) -> dict[str, jax.Array]:
        """The records of an exchange's members, in the places that they have in the round's cohort."""
        if inbox.records is None:
            return {}
        records = {**inbox.records, "replies": inbox.usable.astype(jnp.int32)}
        if inbox.cohort.clients is self.cohort.clients:
            return records
        matches = (inbox.cohort.clients[:, None] == self.cohort.clients) & self.cohort.present
        places = jnp.where(matches.any(axis=1), matches.argmax(axis=1), self.cohort.size)
        return {
            name: add_at(jnp.zeros((self.cohort.size + 1, *rows.shape[1:]), rows.dtype), places, rows)[:-1]
            for name, rows in records.items()
        }

    def table_if(self, counts: jax.Array | bool) -> Table:
        """The table after the round if that `counts`, and else as it was before."""
        table = self.table
        for write in reversed(self.undo if counts is not True else []):
            table = self._written(table, write, jnp.logical_not(counts))
        for write in self.writes:
            table = self._written(table, write, counts)
        return table

    def write_at_once(self, cohort: Cohort) -> None:
        """Bring the table up to date, and let a loop over `cohort` change it in place."""
        if jax.tree.leaves(self.table):
            for write in self.writes:
                self.undo.append(self._saved(write.clients, write.usable))
            self.undo.append(self._saved(cohort.clients, cohort.present))
            self.table = self.table_if(True)
        self.writes = []

    def _written(self, table: Table, write: Write, condition: jax.Array | bool) -> Table:
        index = write.architecture
        clients = jnp.where(write.usable & condition, write.clients, NOBODY)
        entries = {name: table[name] if index is None else table[name][index] for name in write.rows[1]}
        entries = store(entries, write.rows, clients, self.cohort.data, write.execution)
        if index is not None:
            entries = {name: (*table[name][:index], own, *table[name][index + 1 :]) for name, own in entries.items()}
        return table | entries

    def _saved(self, clients: jax.Array, chosen: jax.Array) -> Write:
        def read(client: jax.Array, state: State, data: FederatedData, chunked: bool) -> Results:
            return Results(kept=trees.take(state.clients, data.slot(client)))

        data = self.cohort.data
        state = State(None, None, {}, self.table, jnp.zeros((), jnp.int32), {})
        costs = chosen.astype(jnp.int32)
        rows = map_clients(read, clients, costs, data.homes(clients), state, data, self.cohort.execution).kept
        return Write(rows, clients, chosen, self.cohort.execution)


def _added(first: dict[str, PyTree], second: dict[str, PyTree]) -> dict[str, PyTree]:
    both = {name: jax.tree.map(jnp.add, first[name], second[name]) for name in first if name in second}
    return first | second | both
