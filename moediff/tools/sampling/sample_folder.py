"""The folder that `moediff sample` fills. The npz and the grid are made from the PNGs."""

import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from moediff.data.grids import make_grid
from moediff.diffusion.config import SampleConfig
from moediff.errors import UserError, explain_os_errors, summary
from moediff.files import replacing, write_json
from moediff.output_folders import refuse_unknown_files

FORMAT_VERSION = 1
MAX_GRID_IMAGES = 200
OWN_FILES = ("settings.json", "samples.npz", "grid.png", "images/img*.png")
CHANNELS_KEY = "stacked channels"

# Makes a grid from a reader of images by number, and their count.
Layout = Callable[[Callable[[int], np.ndarray], int], Image.Image]


def _is_our_record(path: Path) -> bool:
    try:
        return {"format_version", "prompts"} <= json.loads(path.read_bytes()).keys()
    except (OSError, ValueError, AttributeError):
        return False


@dataclass(frozen=True)
class SampleFolder:
    path: Path
    labels: list[int]  # One for each image that it should hold.

    def claim(self, settings: dict[str, Any]) -> None:
        """Refuse a folder whose images were made with other settings, as old and new ones would be mixed."""
        record = self.path / "settings.json"
        settings = json.loads(json.dumps({"format_version": FORMAT_VERSION, **settings}))  # Tuples are lists.
        with explain_os_errors(f"use {self.path}"):
            if not _is_our_record(record):
                refuse_unknown_files(self.path, OWN_FILES)
            (self.path / "images").mkdir(exist_ok=True)
            present = self._present()
        if present or (self.path / "samples.npz").exists():
            # A key that is not written has its default: it is optional, or an older moediff lacked it.
            defaults = SampleConfig().model_dump(mode="json") | {"precision": "fp32", "classes": []}
            before, now = defaults | json.loads(record.read_bytes()), defaults | settings
            changes = [
                f"{key} was {before.get(key)} and is now {now.get(key)}"
                for key in now | before
                if before.get(key) != now.get(key)
            ]
            if changes:
                raise UserError(
                    f"{self.path} holds other samples: {'; '.join(changes)}.\n"
                    "Choose another --out, or remove it."
                )
        if extra := present - {self._image(number).name for number in range(len(self.labels))}:
            raise UserError(
                f"{self.path} holds more than {len(self.labels)} images, such as {min(extra)}.\n"
                "Raise --num, or choose another --out."
            )
        write_json(record, settings)

    def missing(self) -> list[int]:
        present = self._present()
        return [number for number in range(len(self.labels)) if self._image(number).name not in present]

    def write(self, numbers: range, images: np.ndarray) -> None:
        for number, pixels in zip(numbers, images, strict=True):
            notes, channels = PngInfo(), pixels.shape[2]
            if channels != 3:  # Grey images, or latents with no VAE. Channels are stacked vertically.
                notes.add_text(CHANNELS_KEY, str(channels))
                pixels = np.concatenate(pixels.transpose(2, 0, 1))
            with replacing(self._image(number)) as draft:
                Image.fromarray(pixels).save(draft, pnginfo=notes)

    def pack(self, num_classes: int, layout: Layout | None = None) -> tuple[Path, Path]:
        """Write samples.npz, an image at a time, and grid.png."""
        count = len(self.labels)
        header = {"descr": "|u1", "fortran_order": False, "shape": (count, *self._read(0).shape)}
        with replacing(self.path / "samples.npz") as draft, zipfile.ZipFile(draft, "w") as archive:
            with archive.open("arr_0.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(file, header)
                for number in range(count):
                    file.write(self._read(number).tobytes())
            with archive.open("arr_1.npy", "w") as file:
                np.save(file, np.array(self.labels, dtype=np.int64))
        with replacing(self.path / "grid.png") as draft:
            if layout:
                layout(self._read, count).save(draft)
            else:
                first = np.stack([*map(self._read, range(min(count, MAX_GRID_IMAGES)))])
                make_grid(first, num_classes).save(draft)
        return self.path / "samples.npz", self.path / "grid.png"

    def _image(self, number: int) -> Path:
        return self.path / "images" / f"img{number:06d}_class{self.labels[number]}.png"

    def _present(self) -> set[str]:
        return {file.name for file in (self.path / "images").glob("img*.png")}

    def _read(self, number: int) -> np.ndarray:
        try:
            with Image.open(self._image(number)) as image:
                pixels, channels = np.asarray(image), image.info.get(CHANNELS_KEY)
        except FileNotFoundError as error:
            raise UserError(f"{error.filename} is missing. Every host must see the same --out.") from error
        except (OSError, SyntaxError) as error:
            raise UserError(
                f"Cannot read {self._image(number)}. {summary(error)}.\nDelete it, and repeat the command."
            ) from error
        return pixels if pixels.ndim == 3 else np.stack(np.split(pixels, int(channels or 1)), axis=2)
