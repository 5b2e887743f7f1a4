"""Decoding and cropping images, and converting them to and from the arrays that models see."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from moediff.data.image_formats import COMMON_FORMATS, image_formats
from moediff.data.shapes import Shape
from moediff.errors import either

MAX_PIXELS = 2**26  # 8192×8192, which takes 256 MiB in each worker that decodes it.
FIRST_RELEASE = "data.reading is 1, and a new run may read it"


def center_crop(image: Image.Image, size: int) -> Image.Image:
    """The resize and crop of ADM (Dhariwal and Nichol), on which published FIDs depend."""
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    left, top = (image.width - size) // 2, (image.height - size) // 2
    return image.crop((left, top, left + size, top + size))


def check_not_too_narrow(image: Image.Image, size: int) -> None:
    """`center_crop` enlarges the whole image before it crops. This checks the header alone."""
    if size**2 * max(image.size) > MAX_PIXELS * min(image.size):
        raise ValueError(
            f"at {image.width}×{image.height} it is too narrow to be enlarged, "
            f"as the limit is {MAX_PIXELS:,} pixels"
        )


def cover_crop(
    image: Image.Image,
    size: tuple[int, int],
    resampling: Image.Resampling,
    place: tuple[float, float] | None = None,
) -> Image.Image:
    """Resize the image until it just covers `size` (height, width), and crop it to that size.

    `place` is the position of the crop from the top and from the left, each in [0, 1). None is the centre.
    """
    height, width = size
    covering = (
        max(height, image.height * width // image.width),
        max(width, image.width * height // image.height),
    )
    top, left = (
        round((whole - part) / 2) if share is None else int(share * (whole - part + 1))
        for whole, part, share in zip(covering, size, place or (None, None), strict=True)
    )
    # Only the part that is kept is resized, so that a very narrow image costs no memory.
    (upper, lower), (first, last) = (
        (start * old / new, (start + part) * old / new)
        for start, part, old, new in zip((top, left), size, image.size[::-1], covering, strict=True)
    )
    return image.resize((width, height), resampling, (first, upper, last, lower))


def upright(image: Image.Image, channels: int) -> Image.Image:
    """The image as a viewer shows it, in 8-bit grey or colour."""
    is_16_bit = image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I")
    image = ImageOps.exif_transpose(image)
    if not is_16_bit and image.mode in ("F", "I"):
        raise ValueError("its 32-bit values have no fixed range. Save it with 8 or 16 bits.")
    if is_16_bit:  # `convert` would clip at 255.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The height and width that `upright` would give, from the header."""
    # `getexif` would decode a whole PNG to look for EXIF data after its pixels. Pillow rotates TIFFs itself.
    is_turned = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if is_turned else (image.height, image.width)


def scaled_pixels(image: Image.Image, mirrored: bool) -> np.ndarray:
    """The image as float32 [C, H, W] in [-1, 1]."""
    pixels = np.atleast_3d(np.asarray(image, dtype=np.float32))
    return (pixels[:, ::-1] if mirrored else pixels).transpose(2, 0, 1) / 127.5 - 1


def image_to_sample(image: Image.Image, shape: Shape, mirrored: bool = False) -> np.ndarray:
    """The image as a viewer shows it, cropped to `shape` and scaled to [-1, 1]."""
    return scaled_pixels(center_crop(upright(image, shape[0]), shape[1]), mirrored)


@contextmanager
def open_image(file: Path | bytes, reading: int = 2) -> Iterator[Image.Image]:
    """An image that is too large is refused from its header, before it is decoded."""
    limit = f"the limit is {MAX_PIXELS:,} pixels"
    known = image_formats(reading)
    PngImagePlugin.MAX_TEXT_CHUNK = known.max_png_chunk  # Pillow has no argument for it.
    # Pillow's warnings about size and odd metadata do not name the file, so they are of no use.
    with warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=known.formats)
        except Image.UnidentifiedImageError:
            size = len(file) if isinstance(file, bytes) else file.stat().st_size
            others = f". {FIRST_RELEASE}" if reading == 1 else ", nor any that Pillow reads"
            unknown = f"it is no {either(COMMON_FORMATS)} image{others}"
            raise ValueError(unknown if size else "it is empty") from None
        except ValueError as error:  # A PNG's text or colour profile is too large.
            raise ValueError(f"{error}. {FIRST_RELEASE}" if reading == 1 else error) from None
        except Image.DecompressionBombError:
            raise ValueError(f"it is far too large, and {limit}") from None
        with image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"it is {image.width}×{image.height}, and {limit}")
            yield image


def decode_image(content: bytes, shape: Shape, mirrored: bool, reading: int = 2) -> np.ndarray:
    """`image_to_sample` for a file's bytes."""
    with open_image(content, reading) as image:
        check_not_too_narrow(image, shape[1])
        return image_to_sample(image, shape, mirrored)


def samples_to_bytes(samples: np.ndarray) -> np.ndarray:
    """Floats [N, C, H, W] in [-1, 1] to uint8 [N, H, W, C]."""
    return np.clip(127.5 * samples + 128, 0, 255).astype(np.uint8).transpose(0, 2, 3, 1)
