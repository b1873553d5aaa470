"""Methods that deal with the order of a layer's units, which means nothing to a network and much to an average."""

from fedjax_lib.algorithms.matching.fedma.passes import trimmed
from fedjax_lib.algorithms.matching.pans import shuffle_error

__all__ = ["shuffle_error", "trimmed"]
