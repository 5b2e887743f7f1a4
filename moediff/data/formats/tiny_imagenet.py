"""`data.kind=tiny_imagenet`. Its `val` folder serves as the test split, since `test` has no labels."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from moediff.data.config import DataConfig
from moediff.data.files.file_list import FileList
from moediff.data.files.index import Index, pack_fingerprint, pack_json, pack_names, stored_index
from moediff.data.files.listing import files_in, visible_entries
from moediff.data.files.skipped import SkippedFiles
from moediff.data.image_formats import image_formats
from moediff.data.listed_source import FileSource
from moediff.data.source import ModelInput, Source, existing_path
from moediff.errors import UserError
from moediff.files import read_settings_text

FOLDER = "tiny-imagenet-200"
TEST_PARTS = ["val/images", "val/val_annotations.txt"]

Lister = Callable[[Path], list[str]]


class TinyImageNetSource(FileSource):
    """A label is the position of its WordNet id among the sorted ids."""

    def __init__(self, config: DataConfig, model: ModelInput, is_test: bool = False) -> None:
        path = existing_path(config)
        root = path / FOLDER if (path / FOLDER).is_dir() else path
        folders = visible_entries(root / "train") if (root / "train").is_dir() else []
        classes = [entry.name for entry in folders if entry.is_dir()]
        if not classes:
            raise UserError(f"{root} has no train/<wnid>/images. Give the folder {FOLDER} as data.path.")

        def build() -> Index:
            skipped = SkippedFiles()
            images_in = partial(_images, image_formats(config.reading).suffixes, skipped)
            labelled = (_test_files if is_test else _training_files)(root, classes, images_in)
            index = pack_names([list(labelled)]) | {"labels": np.array(list(labelled.values()), dtype="<i4")}
            digest = hashlib.sha256(index["names"].tobytes() + index["labels"].tobytes())
            return index | {"classes": pack_json(classes)} | pack_fingerprint(digest) | skipped.packed()

        names = TEST_PARTS if is_test else [f"train/{wnid}/images" for wnid in classes]
        parts = [root / name for name in ("train", *names)]
        index = stored_index(f"tiny_imagenet {config.reading}", parts, build)
        super().__init__(config, model, FileList(root, index))

    @classmethod
    def test_split(cls, config: DataConfig, model: ModelInput) -> Source:
        return cls(config, model, is_test=True)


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


def _images(suffixes: tuple[str, ...], skipped: SkippedFiles, folder: Path) -> list[str]:
    names = files_in(folder, suffixes, skipped)
    if not names:
        raise UserError(f"{folder} has no images. Unpack the data again.")
    return names
