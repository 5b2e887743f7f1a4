"""Which files count as images."""

from functools import cache
from typing import NamedTuple

from PIL import Image

COMMON_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
COMMON_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
JPEG_SUFFIXES = (".jif", ".mpo", ".pjp", ".pjpeg")  # Pillow reads these, but does not register the suffixes.
# Pillow recognises these but cannot decode them, or starts an outside program for it.
NOT_READ = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}


class ImageFormats(NamedTuple):
    suffixes: tuple[str, ...]  # These decide which files are listed.
    formats: tuple[str, ...]  # A listed file may hold any of these, whatever its suffix.
    max_png_chunk: int  # The limit in bytes for a PNG's decompressed text or colour profile.


@cache
def image_formats(reading: int = 2) -> ImageFormats:
    """`reading` is `data.reading`."""
    if reading == 1:
        return ImageFormats(COMMON_SUFFIXES, COMMON_FORMATS, 2**20)
    named = Image.registered_extensions()
    formats = tuple(dict.fromkeys([*COMMON_FORMATS, *(name for name in Image.ID if name not in NOT_READ)]))
    suffixes = {suffix for suffix, name in named.items() if name in formats}
    return ImageFormats(tuple(sorted({*suffixes, *JPEG_SUFFIXES})), formats, 2**26)
