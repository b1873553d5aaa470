"""Faster equivalents of operations that XLA runs slowly, applied to any model.

On a CPU, inside a loop or under `vmap` over weights, the gradient of a convolution or a max-pool takes a path that is
ten times slower than a matrix product. On a GPU, the gradients of a max-pool and of an indexing are scatters, which do
not repeat bit for bit. So a task's functions are traced, and those operations replaced by matrix products and slices,
which differentiate and vectorise like any other code. The strategies for convolutions:

- "native" leaves them to XLA. On a CPU it changes nothing else either.
- "patches" gathers shifted slices and multiplies once.
- "fourier" multiplies in the frequency domain where it can (stride 1, no groups), and else uses patches.
- "auto" is native on accelerators. On a CPU it takes the cheaper of the other two, layer by layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import jax

from fedjax_lib.core.kernels import convolution, dense, pooling, recurrent, scatter
from fedjax_lib.core.kernels.rewrite import Rule, rewrite

Strategy = Literal["auto", "native", "patches", "fourier"]
STRATEGIES: tuple[Strategy, ...] = get_args(Strategy)
Rules = dict[str, Rule]


def accelerate(function: Callable[..., Any], strategy: Strategy = "auto") -> Callable[..., Any]:
    """`function`, with the same results up to rounding. Its arguments and results are pytrees of arrays."""
    convolutions: Rules = {"conv_general_dilated": partial(convolution.rule, strategy)}
    maxima: Rules = {"reduce_window_max": partial(pooling.rule, pooling.MAXIMUM)}
    for_cpu = convolutions | maxima | {"reduce_window_sum": partial(pooling.rule, pooling.SUM)}
    return _rewritten(function, strategy, for_cpu, maxima if strategy in ("auto", "native") else maxima | convolutions)


def accelerate_backward(gradient: Callable[..., Any], strategy: Strategy = "auto") -> Callable[..., Any]:
    """Like `accelerate`, for the operations that appear only once a function is differentiated."""
    for_cpu: Rules = {"dot_general": dense.cpu_rule, "scan": recurrent.rule}
    for_accelerator: Rules = {"dot_general": dense.accelerator_rule, "scatter-add": scatter.rule}
    return _rewritten(gradient, strategy, for_cpu, for_accelerator)


def _rewritten(
    function: Callable[..., Any], strategy: Strategy, for_cpu: Rules, for_accelerator: Rules
) -> Callable[..., Any]:
    if jax.config.values["jax_disable_jit"]:
        return function
    return rewrite(function, {} if strategy == "native" else for_cpu, for_accelerator)
