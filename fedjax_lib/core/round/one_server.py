"""Clients of any architectures under a server with one model of its own, which `architectures.mix` keeps apart."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from fedjax_lib.core.base.state import State
from fedjax_lib.core.exchange.cohort import Cohort
from fedjax_lib.core.exchange.inbox import Inbox
from fedjax_lib.core.exchange.server_side import settle
from fedjax_lib.core.round.algorithm import Algorithm
from fedjax_lib.core.round.method import Initialisers, Method
from fedjax_lib.core.round.mixed_models import Mixture, pattern_of


class Gathered(NamedTuple):
    """A round after its exchanges: an inbox for each architecture, and `settle(proposed) -> state` to end it."""

    inboxes: Sequence[Inbox]
    settle: Callable[[State], State]


Gather = Callable[[State], Gathered]
"""Holds the round's exchanges. `send` reads the given state, which may have more in it than the round's own."""


def serve(
    name: str,
    methods: Sequence[Method],
    play: Callable[[State, Cohort, Gather], State],
    *,
    server_state: Initialisers,
    assignment: Sequence[int] = (),
) -> Algorithm:
    """The algorithm in which each client follows one of `methods`, and `play` is the server's part in a round.

    Args:
        name: The algorithm's name.
        methods: One for each architecture, all with the same `server_model`. With several, its setup has tuples.
        play: `(state, cohort, gather) -> state`.
        server_state: An initialiser for each entry of `state.server` that belongs to all architectures.
        assignment: The index of each client's method. A short list repeats; by default the methods take turns.
    """
    mixture = Mixture(methods, pattern_of(assignment, len(methods)))

    def play_one(method: Method, state: State, cohort: Cohort) -> State:
        def gather(sending: State) -> Gathered:
            inbox = method.exchange(sending, cohort)
            return Gathered([inbox], lambda proposed: settle(state, proposed, inbox))

        return play(state, cohort, gather)

    def play_several(state: State, cohort: Cohort) -> State:
        def gather(sending: State) -> Gathered:
            groups = mixture.exchange(sending, cohort)
            end = partial(mixture.settle, state, groups=groups, cohort=cohort)
            return Gathered([group.inbox for group in groups], end)

        return play(state, cohort, gather)

    def remake(change: Callable[[Method], Method]) -> Algorithm:
        changed = [change(method) for method in methods]
        return serve(name, changed, play, server_state=server_state, assignment=assignment)

    if len(methods) == 1:
        return methods[0].extend(server_state=server_state, play=play_one).build(name)
    return dataclasses.replace(mixture.build(name, play_several, server_state), remake=remake)
