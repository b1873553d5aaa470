"""Random changes to training images, made on the device. Pass one as a task's `augment=`.

Each reads `batch["x"]` with shape (batch, height, width, channels), and draws for each image separately.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

from fedjax_lib.core.base import checks
from fedjax_lib.core.base.types import Batch, Key
from fedjax_lib.errors import UsageError

__all__ = ["chain", "crop", "cutout", "flip"]

Augment = Callable[[Batch, Key], Batch]


def crop(padding: int = 4, fill: Literal["constant", "reflect"] = "constant") -> Augment:
    """Pad every side, with zeros or by reflection, and crop back to size at a random place."""
    checks.count("padding", padding, at_least=0)
    checks.choice("fill", fill, ("constant", "reflect"))

    def change(image: jax.Array, key: Key) -> jax.Array:
        padded = jnp.pad(image, ((padding, padding), (padding, padding), (0, 0)), mode=fill)
        top, left = jax.random.randint(key, (2,), 0, 2 * padding + 1, jnp.int32)
        return jax.lax.dynamic_slice(padded, (top, left, jnp.zeros_like(top)), image.shape)

    return _for_each_image(change)


def flip() -> Augment:
    """Mirror half of the images from left to right."""
    return _for_each_image(lambda image, key: jnp.where(jax.random.bernoulli(key), image[:, ::-1], image))


def cutout(size: int = 16) -> Augment:
    """Set a square to zero. Its centre is uniform over the image, so it may overhang the edge."""
    checks.count("size", size)

    def change(image: jax.Array, key: Key) -> jax.Array:
        corner = jax.random.randint(key, (2,), 0, jnp.array(image.shape[:2]), jnp.int32) - size // 2
        rows, columns = (jnp.arange(image.shape[axis]) - corner[axis] for axis in (0, 1))
        inside = ((rows >= 0) & (rows < size))[:, None] & ((columns >= 0) & (columns < size))
        return jnp.where(inside[..., None], 0, image)

    return _for_each_image(change)


def chain(*augments: Augment) -> Augment:
    """Apply several in turn."""

    def augment(batch: Batch, key: Key) -> Batch:
        for index, each in enumerate(augments):
            batch = each(batch, jax.random.fold_in(key, index))
        return batch

    return augment


def _for_each_image(change: Callable[[jax.Array, Key], jax.Array]) -> Augment:
    def augment(batch: Batch, key: Key) -> Batch:
        images = batch["x"]
        if images.ndim != 4:
            raise UsageError(f"Augmentation needs images of (batch, height, width, channels); got {images.shape}.")
        return {**batch, "x": jax.vmap(change)(images, jax.random.split(key, len(images)))}

    return augment
