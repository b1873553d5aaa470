"""The round in which a method holds its exchanges, questions and loops."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fedjax_lib.core.base import branches, loops, shapes, trees
from fedjax_lib.core.base.state import State
from fedjax_lib.core.base.types import Count, Key, PyTree, Scalar, T
from fedjax_lib.core.data import FederatedData
from fedjax_lib.core.exchange.client_side import Request, Respond, Send
from fedjax_lib.core.exchange.cohort import Cohort, Participation
from fedjax_lib.core.exchange.compatibility import Trait
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.messages import Reply
from fedjax_lib.core.exchange.server_side import exchange
from fedjax_lib.core.exchange.traffic import ByteCount
from fedjax_lib.core.exchange.uplink import UPLINK
from fedjax_lib.core.round.accounts import Accounts, Summary, Write
from fedjax_lib.core.round.hooks import Hooks
from fedjax_lib.core.round.mixed_models import Architectures, Group
from fedjax_lib.core.step.client import Memory
from fedjax_lib.errors import UsageError

Direction = Literal["down", "up"]
Transport = Callable[[State, Cohort, Request], Inbox]
"""What carries an exchange out. The engine's is `exchange`."""
_DIRECTIONS: tuple[Direction, ...] = ("down", "up")


@dataclasses.dataclass(frozen=True, eq=False)
class Round:
    """One round of a method, for its hook `play(round, state) -> state`.

    It counts the traffic, holds the clients' memory, and knows whether the round counts. `play` returns the state that
    it proposes, and the round commits it: whole if every required exchange was accepted and the state is finite, and
    else not at all. The `state` of `play` is the server's alone, without the clients' table.

    `with_cohort`, `extend`, `over` and `without_traffic` give views of the same round, which share its accounts.

    Attributes:
        method: The hooks with which clients train.
        cohort: Who takes part.
    """

    method: Hooks
    cohort: Cohort
    _start: State
    _built: Hooks
    _architectures: Architectures | None
    _accounts: Accounts
    _transport: Transport
    _link: str | None = None
    _counted: tuple[Direction, ...] = _DIRECTIONS

    @classmethod
    def open(
        cls,
        method: Hooks,
        state: State,
        cohort: Cohort,
        architectures: Architectures | None = None,
        transport: Transport = exchange,
    ) -> Self:
        """The round that follows `state`."""
        accounts = Accounts(cohort, state.clients, state.server.get(UPLINK))
        return cls(method, cohort, state, method, architectures, accounts, transport)

    @property
    def key(self) -> Key:
        """The server's key for this round."""
        return self.cohort.server_key(self._start.round)

    @property
    def members(self) -> Participation:
        """Which members of the cohort are asked and answer, and how many steps they take."""
        return self.cohort.participation(self._start.round)

    @property
    def accepted(self) -> jax.Array:
        """Whether the round counts, by all that it has required so far."""
        return jnp.asarray(self._accounts.summary.accepted)

    @property
    def counts(self) -> dict[str, Any]:
        """The replies, faults, steps and bytes so far."""
        return self._accounts.summary.counts

    @property
    def metrics(self) -> dict[str, Scalar]:
        """The means of the replies' metrics so far."""
        return self._accounts.summary.means

    @property
    def memory(self) -> dict[str, PyTree]:
        """The clients' table, with what they remember of this round so far."""
        return self._accounts.table_if(True)

    @property
    def has_architectures(self) -> bool:
        return self._architectures is not None

    # Views.

    def with_cohort(self, cohort: Cohort) -> Self:
        """The view in which other clients are asked, or are given other work."""
        return dataclasses.replace(self, cohort=cohort)

    def extend(self, **hooks: Any) -> Self:
        """The view in which some of the method's hooks, or its channel, are replaced."""
        return dataclasses.replace(self, method=self.method.extend(**hooks))

    def over(self, link: str) -> Self:
        """The view whose traffic also counts in the metric "bytes_" + `link`, which the method must declare."""
        return dataclasses.replace(self, _link=link)

    def without_traffic(self, direction: Direction | None = None) -> Self:
        """The view whose exchanges count no bytes in one direction, or in both: nothing travels, or not as messages."""
        return dataclasses.replace(self, _counted=tuple(d for d in self._counted if direction not in (d, None)))

    # Exchanges.

    def train(self, state: State) -> State:
        """The usual round: one exchange, and the server's update."""
        if self._architectures is not None:
            return self.joined([group.updated() for group in self.exchanges(state)])
        return self.update(state, self.exchange(state))

    def exchange(self, state: State) -> Inbox:
        """Have the cohort train on what `state` sends. The round counts only if enough replies are usable."""
        inbox = self._hold(self._with_memory(state), self.cohort, self.method.request)
        self._enter_training(inbox, inbox.accepted)
        return inbox

    def update(self, state: State, inbox: Inbox) -> State:
        """The method's `server_update`."""
        updated = self.method.server_update(state.replace(clients=self._start.clients), inbox)
        shapes.require_type("server_update", updated, State)
        shapes.require_same("server_update", "the state", _learned(state), _learned(updated), _DECLARE_STATE)
        return updated.replace(clients={})

    def ask(
        self, state: State, answer: Respond, send: Send = lambda state, client: {}, *, required: bool = True
    ) -> Inbox:
        """Put a question to the cohort, on the method's channel. Its bytes count, but not its replies or metrics.

        Args:
            state: What `send` reads.
            answer: `(message, client) -> (reply, memory)`, where `memory` has the entries that change.
            send: `(state, client) -> message`.
            required: Whether the round counts only if enough answers are usable.
        """
        request = Request(send, answer, self.method.channel, is_plain=False)
        inbox = self._hold(self._with_memory(state), self.cohort, request)
        positions, memory = inbox.memory
        self._remember(inbox.replace(memory=(positions, {name: memory[name] for name in memory if name != UPLINK})))
        self._count_traffic(inbox)
        if required:
            self._accounts.add(Summary(accepted=inbox.accepted, all_rejected=_all_rejected(inbox.counts)))
        return inbox

    def train_pooled(self, state: State, data: FederatedData | None = None) -> tuple[Inbox, Memory]:
        """Have the server train as one client would, on everyone's examples or on `data`. Nothing travels.

        The memory that the method's `reply` returns is given back, since there is no client to keep it.
        """
        if self.method.client_state:
            raise UsageError(f"Pooled training has no clients to keep {', '.join(self.method.client_state)}.")
        cohort = self.cohort.pooled(self._start.round, data)
        inbox = self._hold(state.replace(clients={}), cohort, self.method.request._replace(is_plain=False))
        positions, memory = inbox.memory
        self.without_traffic()._enter_training(inbox.replace(memory=(positions, {})), inbox.accepted)
        return inbox, trees.take(memory, 0)

    def exchanges(self, state: State) -> list[Group]:
        """`exchange` for clients of any number of architectures, with one group for each."""
        if self._architectures is None:
            return [Group(self.method, state, self.exchange(state))]
        groups = []
        whole = self._with_memory(state)
        for index, method in enumerate(self._architectures.methods):
            cohort = self.cohort.only(self._architectures.of(self.cohort.clients) == index).replace(quorum=1)
            inbox = self._transport(self._architectures.view(whole, index), cohort, method.request)
            self._enter_training(inbox, True, index)
            groups.append(Group(method, self._architectures.view(state, index), inbox))
        self.require(jnp.stack([group.inbox.accepted for group in groups]).any())
        self.require(sum(group.inbox.counts["replies"] for group in groups) >= self.cohort.quorum)
        return groups

    def joined(self, states: Sequence[State]) -> State:
        """The whole state, from that of each group of `exchanges`."""
        return states[0] if self._architectures is None else self._architectures.joined(states)

    def as_inbox(self, combined: Reply, share: jax.Array | float = 1.0) -> Inbox:
        """The exchanges so far as one inbox for `update`, with replies that the method has combined itself."""
        summary = self._accounts.summary
        return Inbox(
            combined.replace(metrics=summary.means),
            share,
            examples=jnp.asarray(summary.examples),
            cohort=self.cohort,
            accepted=self.accepted,
            counts=summary.counts,
            passed=tuple(transform.name for transform in self.method.channel.uplink),
        )

    # Loops and branches. Their functions get a round of their own, and must use no other.

    def repeat(
        self,
        times: Count,
        bound: int,
        turn: Callable[[Self, jax.Array, T], tuple[T, PyTree]],
        carry: T,
        *,
        required: bool = True,
    ) -> tuple[T, PyTree]:
        """Take `times` turns, at most `bound`, with members of this cohort. They compile once, however many they are.

        `turn(round, index, carry)` returns the next carry, and something to add up or None. The result is the last
        carry and that sum. Clients remember what they did in the earlier turns that were accepted. If the loop is
        `required`, the round counts only if some turn was.
        """
        accounts = self._accounts
        accounts.write_at_once(self.cohort)

        @jax.jit  # Traced once, for its shapes and for the loop.
        def take_turn(index: jax.Array, kept: tuple[PyTree, PyTree, T]) -> tuple[PyTree, Summary, PyTree]:
            table, uplink, carry = kept
            own = Accounts(accounts.cohort, table, uplink, is_nested=True)
            after, addend = turn(dataclasses.replace(self, _accounts=own), index, carry)
            return (own.table_if(own.summary.accepted), own.uplink, _in_types(after, carry)), own.summary, addend

        def add_turn(index: jax.Array, so_far: tuple[PyTree, Summary, PyTree]) -> tuple[PyTree, Summary, PyTree]:
            kept, summary, addend = take_turn(index, so_far[0])
            summary = so_far[1].plus(summary).replace(accepted=so_far[1].accepted | summary.accepted)
            return kept, summary, jax.tree.map(jnp.add, so_far[2], addend)

        kept = accounts.table, accounts.uplink, carry
        summary, total = trees.zeros_like(jax.eval_shape(take_turn, jnp.zeros((), jnp.int32), kept)[1:])
        start: tuple[PyTree, Summary, PyTree] = kept, summary, total
        (accounts.table, accounts.uplink, carry), summary, total = loops.repeat(times, bound, add_turn, start)
        accounts.add(summary if required else summary.replace(accepted=True))
        return carry, total

    def when(self, condition: jax.Array, branch: Callable[[Self, T], T], carry: T) -> T:
        """`branch(round, carry)` if `condition` holds. Otherwise `carry`, at no cost."""
        run = jax.jit(partial(self._branch, branch))  # Traced once, for its shapes and for the branch.
        summary, writes = trees.zeros_like(jax.eval_shape(run, carry)[1:3])
        skipped = carry, summary.replace(accepted=jnp.ones((), bool)), writes, self._accounts.uplink
        return self._enter_branch(*branches.when(condition, lambda now: run(now[0]), skipped))

    def switch(self, index: jax.Array, choices: Sequence[Callable[[Self, T], T]], carry: T) -> T:
        """`choices[index](round, carry)`. All must hold exchanges that give the same metrics and the same memory."""
        return self._enter_branch(*jax.lax.switch(index, [partial(self._branch, each) for each in choices], carry))

    # The accounts.

    def transmit(self, direction: Direction, size: ArrayLike, times: ArrayLike = 1) -> None:
        """Count traffic that is no message of an exchange: `times` messages of `size` bytes. Arrays are summed."""
        self._count_bytes(direction, ByteCount.of(times, size))

    def record(self, **metrics: ArrayLike) -> None:
        """Add to some of the round's metrics, which start from zero and are kept even if it does not count."""
        self._accounts.add(Summary(counts=metrics))

    def require(self, condition: jax.Array | bool) -> None:
        """Let the round count only if `condition` holds."""
        self._accounts.add(Summary(accepted=condition))

    def commit(self, proposed: State) -> State:
        """The state after the round, with the clients' table and the metrics.

        The engine commits what `play` returns. A method commits for itself only to go on with the result, as in an
        update in place that must wait until the round is known to count. Later calls only renew the metrics.
        """
        if self._accounts.is_nested:
            raise UsageError("A round commits once, and not within a loop or a branch.")
        shapes.require_type("play", proposed, State)
        state = proposed if self._accounts.is_committed else self._settled(proposed)
        self._accounts.is_committed = True
        summary = self._accounts.summary
        metrics = {**state.metrics, **summary.means, **summary.counts}
        if undeclared := sorted(metrics.keys() - self._start.metrics.keys()):
            raise UsageError(f"The method reports {undeclared} without declaring them. Add them to its `metrics`.")
        shapes.require_same("that reports them", "the metrics", self._start.metrics, metrics, _DECLARE_SHAPE)
        return state.replace(metrics=trees.cast_like(metrics, self._start.metrics))

    def member_records(self) -> dict[str, jax.Array]:
        """For each place of the cohort, who was there and what it did. A mean is NaN without a usable reply."""
        cohort = self._accounts.cohort
        sums = dict(self._accounts.summary.members)
        replies = sums.pop("replies", jnp.zeros(cohort.size, jnp.int32))
        steps = sums.pop("steps", jnp.zeros(cohort.size, jnp.int32))
        means = jax.vmap(lambda row, count: jax.tree.map(lambda sum_: sum_ / count, row))(sums, replies)
        records = {"ids": jnp.where(cohort.present, cohort.clients, -1), "replied": replies > 0, "steps": steps}
        return {f"member_{name}": column for name, column in (records | means).items()}

    def _with_memory(self, state: State) -> State:
        state = state.replace(clients=self.memory)
        return state if self._accounts.uplink is None else state.with_server(**{UPLINK: self._accounts.uplink})

    def _hold(self, state: State, cohort: Cohort, request: Request) -> Inbox:
        if self._architectures is not None:
            raise UsageError("These clients differ in architecture, so the method must use round.exchanges.")
        accounts = self._accounts
        accounts.exchanges += 1
        request = request._replace(is_plain=request.is_plain and accounts.exchanges == 1 and not accounts.is_nested)
        if request != self._built.request:
            self._built.channel.refuse_conflicts(traits=[Trait.HAS_SEVERAL_EXCHANGES])
            request.channel.refuse_conflicts()
        inbox = self._transport(state, cohort, request)
        for transform in self._built.channel.uplink:
            if transform.protects and transform.name not in inbox.passed and inbox.combined.payload():
                raise UsageError(f"This method asks its clients something that would go around {transform.name}.")
        return inbox

    def _enter_training(self, inbox: Inbox, accepted: jax.Array | bool, architecture: int | None = None) -> None:
        accounts = self._accounts
        counts = {name: count for name, count in inbox.counts.items() if not isinstance(count, ByteCount)}
        accounts.add(Summary(counts, inbox.combined.metrics, inbox.examples, accounts.member_sums(inbox), accepted))
        if inbox.uplink is not None:
            accounts.uplink = trees.cast_like(inbox.uplink, accounts.uplink)
        self._remember(inbox, architecture)
        self._count_traffic(inbox)

    def _remember(self, inbox: Inbox, architecture: int | None = None) -> None:
        if jax.tree.leaves(inbox.memory[1]):
            cohort = inbox.cohort
            self._accounts.writes.append(
                Write(inbox.memory, cohort.clients, inbox.usable, cohort.execution, architecture)
            )

    def _count_traffic(self, inbox: Inbox) -> None:
        for direction in _DIRECTIONS:
            size = inbox.counts[f"bytes_{direction}"]
            self._count_bytes(direction, size if direction in self._counted else trees.zeros_like(size))

    def _count_bytes(self, direction: Direction, size: ByteCount) -> None:
        self._accounts.add(Summary(counts={f"bytes_{name}": size for name in (direction, self._link) if name}))

    def _branch(self, branch: Callable[[Self, T], T], carry: T) -> tuple[T, Summary, list[Write], PyTree]:
        own = Accounts(self._accounts.cohort, self.memory, self._accounts.uplink, is_nested=True)
        after = branch(dataclasses.replace(self, _accounts=own), carry)
        if own.undo:
            raise UsageError("Clients that keep memory cannot loop within a branch. Give the loop 0 turns instead.")
        return _in_types(after, carry), own.summary, own.writes, own.uplink

    def _enter_branch(self, carry: T, summary: Summary, writes: list[Write], uplink: PyTree) -> T:
        self._accounts.add(summary)
        self._accounts.writes += writes
        self._accounts.uplink = uplink
        return carry

    def _settled(self, proposed: State) -> State:
        accounts = self._accounts
        old = _learned(self._start)
        shapes.require_same("play", "the state", old, _learned(proposed), _DECLARE_STATE)
        new = _in_types(_learned(proposed), old)
        changed = [a for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True) if a is not b]
        finite = trees.all_finite(changed)
        applied = self.accepted & finite
        diverged = _all_rejected(self.counts) | accounts.summary.all_rejected | (self.accepted & ~finite)
        state = self._start.replace(
            **trees.select(applied, new, old),
            clients=accounts.table_if(applied),
            round=self._start.round + 1,
            metrics={**proposed.metrics, **self._no_counts(), "applied": applied, "diverged": diverged},
        )
        # What the uplink has spent, it has spent even if the round does not count.
        return state if accounts.uplink is None else state.with_server(**{UPLINK: accounts.uplink})

    def _no_counts(self) -> dict[str, Any]:
        """For a round that holds no exchange, the counts of the one before must not stand."""
        names = ("replies", "rejected", "dropouts", "stragglers", "steps", "bytes_down", "bytes_up")
        return trees.zeros_like({name: self._start.metrics[name] for name in names})


_DECLARE_STATE = "Declare new entries in server_state."
_DECLARE_SHAPE = 'Declare an array with its shape, as in metrics={"recall": (10,)}.'


def _learned(state: State) -> dict[str, PyTree]:
    return {"params": state.params, "model_state": state.model_state, "server": state.server}


def _in_types(tree: T, template: T) -> T:
    """`trees.cast_like`, after which a leaf that has not changed is still known by its identity."""
    return jax.tree.map(lambda new, old: new if new is old else trees.cast_like(new, jnp.asarray(old)), tree, template)


def _all_rejected(counts: dict[str, Any]) -> jax.Array:
    return jnp.logical_and(counts.get("rejected", 0) > 0, counts.get("replies", 0) == 0)
