"""Faster equivalents of operations that XLA runs slowly on a CPU, applied to any model.

Inside a loop or under `vmap` over weights, the gradient of a convolution or a max-pool takes a path that
is ten times slower than a matrix product. So a task's functions are traced and those operations replaced
by matrix products and slices, which differentiate and vectorise like any other code. The strategies:

- "native" changes nothing.
- "patches" gathers shifted slices and multiplies once.
- "fourier" multiplies in the frequency domain where it can (stride 1, no groups), and else uses patches.
- "auto" is native on accelerators. On a CPU it takes the cheaper of the other two, layer by layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax

from fedjax_lib.core.kernels import convolution, dense, pooling, recurrent
from fedjax_lib.core.kernels.rewrite import Rule, rewrite

Strategy = Literal["auto", "native", "patches", "fourier"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)


def accelerate(function: Callable[..., Any], strategy: Strategy = "auto") -> Callable[..., Any]:
    """`function`, with the same results up to rounding. Its arguments and results are pytrees of arrays."""
    rules: dict[str, Rule] = {
        "conv_general_dilated": partial(convolution.rule, strategy),
        "reduce_window_max": partial(pooling.rule, pooling.MAXIMUM),
        "reduce_window_sum": partial(pooling.rule, pooling.SUM),
    }
    return rewrite(function, rules) if _rewrites(strategy) else function


def accelerate_backward(gradient: Callable[..., Any], strategy: Strategy = "auto") -> Callable[..., Any]:
    """Like `accelerate`, for the operations that appear only once a function is differentiated."""
    on_cpu = _rewrites(strategy) and jax.default_backend() == "cpu"
    return rewrite(gradient, {"dot_general": dense.rule, "scan": recurrent.rule}) if on_cpu else gradient


def _rewrites(strategy: Strategy) -> bool:
    on_accelerator = strategy == "auto" and jax.default_backend() != "cpu"
    return not (strategy == "native" or on_accelerator or jax.config.values["jax_disable_jit"])
