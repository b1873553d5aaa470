"""Everything that training carries from one round to the next."""

from typing import Any

import jax

from fedjax_lib.core.base.types import PyTree, Record, static


class State(Record):
    """A pytree whose structure, shapes and dtypes stay the same throughout a stage.

    Attributes:
        params: What the server trains. For a plain task, the tree that its `init` returned.
        model_state: The part of the model that is not trained, such as BatchNorm statistics, or None.
        server: Whatever else the server keeps, by name.
        clients: What clients keep between rounds, by name, with one row a client. For data that is
            `on_host`, a `HostTable` in their place.
        round: The number of rounds played.
        metrics: Figures of the last round.
        stage: Which stage of a method of several this state belongs to.
        design: What the stage before chose for this one's structure, as text. A checkpoint is restored by entering
            the stage from a state that already has it.
    """

    params: PyTree
    model_state: PyTree
    server: dict[str, PyTree]
    clients: Any
    round: jax.Array
    metrics: dict[str, Any]
    stage: int = static(default=0)
    design: str | None = static(default=None)

    def with_server(self, **entries: PyTree) -> "State":
        """A copy with some entries of `server` replaced."""
        return self.replace(server={**self.server, **entries})
