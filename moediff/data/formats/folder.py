"""`data.kind=folder`: images in class folders, with labels in a dataset.json, or without labels."""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image

from moediff.data.config import DataConfig
from moediff.data.files.labelled_folders import Wanted, list_labelled
from moediff.data.files.unreadable import decoding
from moediff.data.image_formats import image_formats
from moediff.data.images import open_image
from moediff.data.listed_source import FileSource
from moediff.data.source import ModelInput, existing_path

REPA_FOLDER = "images"


class FolderSource(FileSource):
    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        root = existing_path(config)
        if config.reading > 1 and (root / REPA_FOLDER / "dataset.json").is_file():
            root /= REPA_FOLDER
        wanted = Wanted(image_formats(config.reading).suffixes, "image", ".jpg", model.condition == "label")
        super().__init__(config, model, list_labelled(root, wanted, config))

    @contextmanager
    def open_image(self, index: int) -> Iterator[Image.Image]:
        content, name = self.files.read(index)
        with decoding(name), open_image(content, self.config.reading) as image:
            yield image
