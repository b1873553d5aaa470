"""Secure aggregation and other cryptographic protocols. They are simulations, and have not been audited.

`secagg`, `turbo_aggregate`, `paillier` and `dtahe` are transforms for a method's `uplink`. The protocols behind them
are plain functions of integer arrays: `pairwise_sum`, `circular_sum`, `paillier_sum` and `linear_sum`.
"""

from collections.abc import Callable

from fedjax_lib.core.exchange.uplink import Uplink
from fedjax_lib.secure.circular import circular_sum
from fedjax_lib.secure.committee import Committee
from fedjax_lib.secure.contract import Contract
from fedjax_lib.secure.intersection import Alignment, intersect
from fedjax_lib.secure.ledger import Block, Ledger, first_invalid
from fedjax_lib.secure.linear import linear_sum
from fedjax_lib.secure.packed_paillier import Encrypted, Packing, PaillierKey, add_encrypted, paillier_sum
from fedjax_lib.secure.pairwise import pairwise_sum
from fedjax_lib.secure.protocol import Aborted, Costs, Outcome
from fedjax_lib.secure.stakes import Replay, replay
from fedjax_lib.secure.transforms import dtahe, paillier, secagg, turbo_aggregate

__all__ = [
    "Aborted",
    "Alignment",
    "Block",
    "Committee",
    "Contract",
    "Costs",
    "Encrypted",
    "Ledger",
    "Outcome",
    "Packing",
    "PaillierKey",
    "Replay",
    "add_encrypted",
    "circular_sum",
    "dtahe",
    "first_invalid",
    "intersect",
    "linear_sum",
    "paillier",
    "paillier_sum",
    "pairwise_sum",
    "replay",
    "secagg",
    "turbo_aggregate",
]

STAGES: dict[str, Callable[..., Uplink]] = {each.__name__: each for each in (secagg, turbo_aggregate, paillier, dtahe)}
"""The factories that a config can name."""
