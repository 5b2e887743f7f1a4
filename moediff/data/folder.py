"""Images in class folders: `<root>/<class>/<image>`."""

from pathlib import Path

import numpy as np

from moediff.data.image_formats import image_formats
from moediff.data.images import decode_image
from moediff.data.listing import ClassFolders
from moediff.data.source import Shape
from moediff.data.unreadable import decoding


class FolderSource(ClassFolders):
    noun, usual_suffix = "image", ".jpg"

    def __init__(self, root: Path, shape: Shape, max_unreadable: float, reading: int = 2) -> None:
        super().__init__(root, image_formats(reading).suffixes, max_unreadable)
        self.shape, self.reading = shape, reading

    def read_exactly(self, index: int, mirrored: bool) -> np.ndarray:
        path, content = self.file_at(index)
        with decoding(path):
            return decode_image(content, self.shape, mirrored, self.reading)
