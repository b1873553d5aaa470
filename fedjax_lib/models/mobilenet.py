"""MobileNet: Howard et al., arXiv 1704.04861, and its second version, Sandler et al., arXiv 1801.04381."""

from typing import Literal

import jax
from flax import linen as nn

from fedjax_lib.core.base import checks
from fedjax_lib.models.layers import Norm, as_images, check_layers, normalise

# Each stage's channels, its blocks, and the stride of its first block.
_SEPARABLE_STAGES = ((64, 1, 1), (128, 2, 2), (256, 2, 2), (512, 6, 2), (1024, 2, 2))
_INVERTED_STAGES = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))
_STEM_CHANNELS = 32
_EXPANSION = 6
_LAST_CHANNELS = 1280


class MobileNet(nn.Module):
    """Depthwise separable convolutions: a plain stack of them, or in version 2 inverted residual blocks.

    Attributes:
        outputs: The number of classes or targets.
        version: 1 or 2.
        multiplier: Scales the channels of every layer, which are then rounded to a multiple of 8.
        norm: The normalisation after each convolution. The papers have "batch".
        stem_stride: The stride of the first convolution. The papers have 2, for images of 224 pixels a side.
        dropout: The share of features that is dropped in training.
    """

    outputs: int
    version: Literal[1, 2] = 2
    multiplier: float = 1.0
    norm: Norm = "group"
    stem_stride: int = 1
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_layers(self.dropout, self.norm, stem_stride=self.stem_stride)
        checks.number("multiplier", self.multiplier, above=0)
        checks.choice("version", str(self.version), ("1", "2"))
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = nn.relu6(self._convolve(as_images(x, 1), self._scaled(_STEM_CHANNELS), train, 3, self.stem_stride))
        x = self._separable_blocks(x, train) if self.version == 1 else self._inverted_blocks(x, train)
        features = nn.Dropout(self.dropout, deterministic=not train)(x.mean(axis=(1, 2)))
        return nn.Dense(self.outputs, name="head")(features)

    @nn.nowrap
    def _separable_blocks(self, x: jax.Array, train: bool) -> jax.Array:
        for channels, blocks, stride in _SEPARABLE_STAGES:
            for block in range(blocks):
                x = self._depthwise(x, 1 if block else stride, train)
                x = nn.relu6(self._convolve(x, self._scaled(channels), train))
        return x

    @nn.nowrap
    def _inverted_blocks(self, x: jax.Array, train: bool) -> jax.Array:
        for stage, (channels, blocks, stride) in enumerate(_INVERTED_STAGES):
            for block in range(blocks):
                step = 1 if block else stride
                wide = nn.relu6(self._convolve(x, _EXPANSION * x.shape[-1], train)) if stage else x
                narrow = self._convolve(self._depthwise(wide, step, train), self._scaled(channels), train)
                x = x + narrow if step == 1 and x.shape[-1] == narrow.shape[-1] else narrow
        return nn.relu6(self._convolve(x, max(_LAST_CHANNELS, self._scaled(_LAST_CHANNELS)), train))

    @nn.nowrap
    def _depthwise(self, x: jax.Array, stride: int, train: bool) -> jax.Array:
        return nn.relu6(self._convolve(x, x.shape[-1], train, 3, stride, groups=x.shape[-1]))

    @nn.nowrap
    def _convolve(
        self, x: jax.Array, channels: int, train: bool, size: int = 1, stride: int = 1, groups: int = 1
    ) -> jax.Array:
        layer = nn.Conv(
            channels,
            (size, size),
            stride,
            size // 2,
            feature_group_count=groups,
            use_bias=self.norm == "none",
            kernel_init=nn.initializers.he_normal(),
        )
        return normalise(layer(x), self.norm, train)

    @nn.nowrap
    def _scaled(self, channels: int) -> int:
        """The nearest multiple of 8, or the next if that would lose over a tenth."""
        exact = channels * self.multiplier
        nearest = max(8, int(exact + 4) // 8 * 8)
        return nearest if nearest >= 0.9 * exact else nearest + 8
