"""Tiny-ImageNet. Its `val` folder serves as the test split, since `test` has no labels."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from moediff.data.image_formats import image_formats
from moediff.data.images import decode_image
from moediff.data.index import name_at, pack_names
from moediff.data.listing import files_in, visible_entries
from moediff.data.passed_over import PassedOver
from moediff.data.source import Shape
from moediff.data.unreadable import FileSource, decoding, read_file
from moediff.errors import UserError
from moediff.files import read_settings_text

FOLDER = "tiny-imagenet-200"

Lister = Callable[[Path], list[str]]


class TinyImageNetSource(FileSource):
    """A label is the rank of its WordNet id among the sorted ids."""

    def __init__(
        self, path: Path, shape: Shape, max_unreadable: float, is_test: bool, reading: int = 2
    ) -> None:
        self.root = root = path / FOLDER if (path / FOLDER).is_dir() else path
        folders = visible_entries(root / "train") if (root / "train").is_dir() else []
        classes = [entry.name for entry in folders if entry.is_dir()]
        if not classes:
            raise UserError(f"{root} has no train/<wnid>/images. Give the folder {FOLDER} as data.path.")
        self.reading, passed_over = reading, PassedOver()
        images_in = partial(_images, image_formats(reading).suffixes, passed_over)
        labelled = (_test_files if is_test else _training_files)(root, classes, images_in)
        passed_over.report(root)
        self.shape, self.class_names, self.num_classes = shape, classes, len(classes)
        self.names, labels = pack_names([list(labelled)]), np.array(list(labelled.values()), dtype="<i4")
        self.fingerprint = hashlib.sha256(self.names["names"].tobytes() + labels.tobytes()).hexdigest()
        super().__init__(labels, max_unreadable)

    def read_exactly(self, index: int, mirrored: bool) -> np.ndarray:
        path = self.root / name_at(self.names, index)
        with decoding(path):
            return decode_image(read_file(path), self.shape, mirrored, self.reading)


def _training_files(root: Path, classes: list[str], images_in: Lister) -> dict[str, int]:
    folders = (f"train/{wnid}/images" for wnid in classes)
    return {
        f"{folder}/{name}": label for label, folder in enumerate(folders) for name in images_in(root / folder)
    }


def _test_files(root: Path, classes: list[str], images_in: Lister) -> dict[str, int]:
    path, label_of = root / "val/val_annotations.txt", {wnid: label for label, wnid in enumerate(classes)}
    names, labels = dict.fromkeys(images_in(root / "val/images")), dict[str, int]()
    for number, line in enumerate(read_settings_text(path).splitlines(), start=1):
        match line.split():
            case []:
                pass
            case [name, wnid, *_] if name in names and name not in labels and wnid in label_of:
                labels[name] = label_of[wnid]
            case _:
                raise UserError(
                    f"{path}, line {number}, is {line[:60]!r}. Each line should name another image in "
                    "val/images and then, after a tab, a class in train."
                )
    if unlabelled := names.keys() - labels.keys():
        raise UserError(f"{path} has no line for {min(unlabelled)}. Add one, or remove the image.")
    return {f"val/images/{name}": labels[name] for name in names}


def _images(suffixes: tuple[str, ...], passed_over: PassedOver, folder: Path) -> list[str]:
    names = files_in(folder, suffixes, passed_over)
    if not names:
        raise UserError(f"{folder} has no images. Unpack the data again.")
    return names
