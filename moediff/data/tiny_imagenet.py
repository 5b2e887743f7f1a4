"""Tiny-ImageNet. Its `val` folder serves as the test split, since `test` has no labels."""

import hashlib
from pathlib import Path

import numpy as np

from moediff.data.images import IMAGE_SUFFIXES, decode_image
from moediff.data.index import name_at, pack_names
from moediff.data.listing import visible_entries
from moediff.data.source import Shape
from moediff.data.unreadable import FileSource, decoding, read_file
from moediff.errors import UserError
from moediff.files import read_settings_text

FOLDER = "tiny-imagenet-200"


class TinyImageNetSource(FileSource):
    """A label is the rank of its WordNet id among the sorted ids."""

    def __init__(self, path: Path, shape: Shape, max_unreadable: float, is_test: bool) -> None:
        self.root = root = path / FOLDER if (path / FOLDER).is_dir() else path
        folders = visible_entries(root / "train") if (root / "train").is_dir() else []
        classes = [entry.name for entry in folders if entry.is_dir()]
        if not classes:
            raise UserError(f"{root} has no train/<wnid>/images. Give the folder {FOLDER} as data.path.")
        labelled = _test_files(root, classes) if is_test else _training_files(root, classes)
        self.shape, self.class_names, self.num_classes = shape, classes, len(classes)
        self.names, labels = pack_names([list(labelled)]), np.array(list(labelled.values()), dtype="<i4")
        self.fingerprint = hashlib.sha256(self.names["names"].tobytes() + labels.tobytes()).hexdigest()
        super().__init__(labels, max_unreadable)

    def read_exactly(self, index: int, mirrored: bool) -> np.ndarray:
        path = self.root / name_at(self.names, index)
        with decoding(path):
            return decode_image(read_file(path), self.shape, mirrored)


def _training_files(root: Path, classes: list[str]) -> dict[str, int]:
    folders = (f"train/{wnid}/images" for wnid in classes)
    return {
        f"{folder}/{name}": label for label, folder in enumerate(folders) for name in _pictures(root / folder)
    }


def _test_files(root: Path, classes: list[str]) -> dict[str, int]:
    path, label_of = root / "val/val_annotations.txt", {wnid: label for label, wnid in enumerate(classes)}
    names, labels = dict.fromkeys(_pictures(root / "val/images")), dict[str, int]()
    for number, line in enumerate(read_settings_text(path).splitlines(), start=1):
        match line.split():
            case []:
                pass
            case [name, wnid, *_] if name in names and name not in labels and wnid in label_of:
                labels[name] = label_of[wnid]
            case _:
                raise UserError(
                    f"{path}, line {number}, is {line[:60]!r}. Each line should name another picture in "
                    "val/images and then, after a tab, a class in train."
                )
    if unlabelled := names.keys() - labels.keys():
        raise UserError(f"{path} has no line for {min(unlabelled)}. Add one, or remove the picture.")
    return {f"val/images/{name}": labels[name] for name in names}


def _pictures(folder: Path) -> list[str]:
    names = [entry.name for entry in visible_entries(folder) if entry.name.lower().endswith(IMAGE_SUFFIXES)]
    if not names:
        raise UserError(f"{folder} has no pictures. Unpack the data again.")
    return names
