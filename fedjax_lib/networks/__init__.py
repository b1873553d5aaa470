"""Simulated time, energy and lost uploads.

`metered(algorithm, mobile())` adds the metrics "seconds" and "joules" to any method. A link is a transform that loses
uploads: pass one to a method as `uplink=[networks.erasures(0.2)]`.
"""

from collections.abc import Callable

from fedjax_lib.core.exchange.uplink import Uplink
from fedjax_lib.networks.allocation import time_shared
from fedjax_lib.networks.devices import heavy_tailed, mobile
from fedjax_lib.networks.fading import rayleigh
from fedjax_lib.networks.links import erasures, packets
from fedjax_lib.networks.meter import Cost, Load, Network, metered

__all__ = [
    "Cost",
    "Load",
    "Network",
    "erasures",
    "heavy_tailed",
    "metered",
    "mobile",
    "packets",
    "rayleigh",
    "time_shared",
]

NETWORKS: dict[str, Callable[..., Network]] = {
    "mobile": mobile,
    "heavy_tailed": heavy_tailed,
    "rayleigh": rayleigh,
    "time_shared": time_shared,
}
"""The models of time and energy that a config can name."""

STAGES: dict[str, Callable[..., Uplink]] = {"erasures": erasures, "packets": packets}
"""The links that a config can name."""
