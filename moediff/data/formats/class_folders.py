"""`data.kind=folder`: images in class folders, as `<root>/<class>/<image>`."""

from pathlib import Path

from moediff.data.config import DataConfig
from moediff.data.files.listing import ClassFolders
from moediff.data.image_formats import image_formats
from moediff.data.listed_source import ListedSource
from moediff.data.source import ModelInput, existing_path


class ClassFolderSource(ListedSource):
    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        suffixes = image_formats(config.reading).suffixes
        self.files = files = ClassFolders(existing_path(config), suffixes, "image", ".jpg")
        super().__init__(
            config, model, len(files), files.fingerprint, labels=files.labels, class_names=files.class_names
        )

    def image_file(self, index: int) -> Path:
        return self.files[index]
