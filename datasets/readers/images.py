"""Pictures as arrays of one shape."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fedjax_lib.datasets.records import require_size
from fedjax_lib.errors import UsageError

_DEEP = ("I", "F")


def read_images(
    count: int, open_image: Callable[[int], tuple[str, Image.Image]], shape: Sequence[int] | None, *, mixed: bool = True
) -> Any:
    """Bytes of (count, height, width, channels). `open_image(index)` gives an image and its name.

    With a `shape` of (height, width), or (height, width, 1 or 3), images are resized to it. They are grey if all are.
    Without `mixed`, no image may so decide the others' channels.
    """
    if shape is not None and (len(shape) not in (2, 3) or tuple(shape[2:]) not in ((), (1,), (3,))):
        raise UsageError(f"shape must be height,width or height,width,channels, with 1 or 3 channels; got {shape}.")
    first, image = open_image(0)
    size = (shape[1], shape[0]) if shape else ImageOps.exif_transpose(image).size
    channels = shape[2] if shape and len(shape) == 3 else 3
    require_size(f"{count:,} images of {size}", count * size[0] * size[1] * channels, "Give a smaller shape.")
    images, greys = np.empty((count, size[1], size[0], channels), np.uint8), 0
    for index in range(count):
        name, image = open_image(index)
        with image:
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in _DEEP:
            raise UsageError(f"{name} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        if image.size != size and not shape:
            raise UsageError(f"{name} is {image.size} pixels and {first} is {size}. Set shape=32,32 or so to resize.")
        greys += Image.getmodebase(image.mode) == "L"
        images[index] = np.atleast_3d(np.asarray(image.convert("RGB" if channels == 3 else "L").resize(size)))
    if len(shape or ()) == 3:
        return images
    if 0 < greys < count and not mixed:
        raise UsageError(f"Some images are grey and others in colour. Say which to use: shape={size[1]},{size[0]},3.")
    return images[..., :1].copy() if greys == count else images
