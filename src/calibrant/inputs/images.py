"""The images that predictions were made from, as a calibrator reads them."""

import math

from calibrant.backend.arrays import Array, cast, namespace

_LEAST_VARIANCE = 1e-30


def as_image(image: Array, shape: tuple[int, ...]) -> Array:
    """As (B, channels, *spatial), for cases of the shape (B, *spatial)."""
    if len(shape) == 1:
        raise ValueError("images belong to cases with spatial axes, but predictions has rows.")
    image = image[:, None] if tuple(image.shape) == shape else image
    if (*image.shape[:1], *image.shape[2:]) != shape:
        raise ValueError(
            f"image has shape {tuple(image.shape)} with its batch axis, but needs {shape}, "
            "or the same with the channels as axis 1."
        )
    if math.prod(shape) and not math.isfinite(float(image.min()) + float(image.max())):
        raise ValueError("image has NaN or infinity. Fill those voxels in.")
    return image


def standardised(image: Array) -> Array:
    """Each channel of each case with a mean of 0 and a variance of 1, in float32."""
    xp, flat = namespace(image), cast(image, "float32").reshape(*image.shape[:2], math.prod(image.shape[2:]))
    centred = flat - xp.mean(flat, axis=-1, keepdims=True)
    # A large offset leaves an error in the first mean.
    centred = centred - xp.mean(centred, axis=-1, keepdims=True)
    return (centred / xp.sqrt(xp.mean(centred * centred, axis=-1, keepdims=True) + _LEAST_VARIANCE)).reshape(
        image.shape
    )


def check_image_channels(image: Array | None, fitted: int) -> None:
    """A calibrator that reads no image takes any."""
    if fitted and image is None:
        raise ValueError("The calibrator was fitted with images, so it needs them too. Pass images=IMAGES.")
    if fitted and image is not None and image.shape[1] != fitted:
        raise ValueError(f"image has {image.shape[1]} channels, but the calibrator was fitted with {fitted}.")
