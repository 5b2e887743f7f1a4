"""Images that are embedded in the page as data URLs."""

import base64
import io
import re
from pathlib import Path

from PIL import Image

from moediff.checkpoint.folders import step_of
from moediff.tools.report.samples import spread

MAX_PREVIEWS = 6
PREVIEW_PIXELS = 1200
MAX_LOSSLESS_BYTES = 60_000


def embedded(image: Image.Image) -> str:
    """A data URL. Drawings stay exact, and photographs, which would swell the page, become JPEG."""
    for kind, options in (("png", {}), ("jpeg", {"quality": 85, "subsampling": 0})):
        file = io.BytesIO()
        image.save(file, kind, **options)
        if file.tell() <= MAX_LOSSLESS_BYTES:
            break
    return data_url(file.getvalue(), kind)


def data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def previews(run: Path) -> tuple[dict[int, str | None], int]:
    """Some of a run's previews by step, with None for an unreadable one, and how many it has."""
    files = (run / "previews").glob("step-*.png")
    by_step = {step_of(file.with_suffix("")): file for file in files if re.fullmatch(r"step-\d+", file.stem)}
    return {step: _downscaled(by_step[step]) for step in spread(sorted(by_step), MAX_PREVIEWS)}, len(by_step)


def _downscaled(path: Path) -> str | None:
    try:
        with Image.open(path) as image:
            image.thumbnail((PREVIEW_PIXELS, PREVIEW_PIXELS))
            return embedded(image if image.mode == "L" else image.convert("RGB"))
    # Pillow raises SyntaxError for a broken chunk.
    except (OSError, SyntaxError, Image.DecompressionBombError):
        return None
