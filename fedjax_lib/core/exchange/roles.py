"""The kinds of thing that clients upload."""

import enum

from fedjax_lib.core.base.types import PyTree


class Role(enum.StrEnum):
    """The kinds of thing in a reply. Statistics are summed, and the others go through the aggregator."""

    DELTA = "delta"
    MODEL_STATE = "model_state"
    AUXILIARY = "auxiliary"
    STATISTICS = "statistics"


AVERAGED = frozenset(Role) - {Role.STATISTICS}
Payload = dict[Role, PyTree]
