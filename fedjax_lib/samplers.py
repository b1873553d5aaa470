"""Rules that choose each round's clients. Write your own with `fj.Sampler`."""

from fedjax_lib.core.sampling import everyone, uniform

__all__ = ["everyone", "uniform"]
