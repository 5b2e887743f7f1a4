"""Images in class folders: `<root>/<class>/<image>`."""

from pathlib import Path

import numpy as np

from moediff.data.images import IMAGE_SUFFIXES, decode_image
from moediff.data.listing import ClassFolders
from moediff.data.source import Shape
from moediff.data.unreadable import decoding


class FolderSource(ClassFolders):
    suffixes, noun = IMAGE_SUFFIXES, "image"

    def __init__(self, root: Path, shape: Shape, max_unreadable: float) -> None:
        super().__init__(root, max_unreadable)
        self.shape = shape

    def read_exactly(self, index: int, mirrored: bool) -> np.ndarray:
        path, content = self.file_at(index)
        with decoding(path):
            return decode_image(content, self.shape, mirrored)
