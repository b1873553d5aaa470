"""Transforms that make uploads smaller. Pass one to a method as `uplink=[compression.quantise()]`."""

from collections.abc import Callable

from fedjax_lib.compression.codecs import half, quantise, top_k
from fedjax_lib.core.exchange.uplink import Uplink

__all__ = ["half", "quantise", "top_k"]

STAGES: dict[str, Callable[..., Uplink]] = {"half": half, "quantise": quantise, "top_k": top_k}
"""The factories that a config can name."""
