"""Methods that deal with the order of a layer's units, which means nothing to a network and much to an average."""

from fedjax_lib.algorithms.matching.pans import shuffle_error
from fedjax_lib.algorithms.matching.passes import trimmed

__all__ = ["shuffle_error", "trimmed"]
