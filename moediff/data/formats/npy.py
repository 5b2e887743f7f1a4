"""`data.kind=npy`: the latent caches of EDM2, REPA and fast-DiT, with one .npy file for each image."""

import hashlib
import io
import os
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from moediff.config.limits import MAX_CLASSES
from moediff.config.loading import as_override
from moediff.data.config import DataConfig
from moediff.data.files import dataset_json
from moediff.data.files.file_list import FileList
from moediff.data.files.index import Index, pack_fingerprint, pack_names, spot_checked, stored_index, watching
from moediff.data.files.labelled_folders import Wanted, list_labelled
from moediff.data.files.listing import composed, files_in, natural_order
from moediff.data.files.npy import read_floats, read_header
from moediff.data.files.skipped import SkippedFiles
from moediff.data.files.threaded_reading import read_each
from moediff.data.files.unreadable import decoding, read_file
from moediff.data.formats.latent_files import LatentFileSource, required_vae
from moediff.data.shapes import Size
from moediff.data.source import ModelInput, Sample, View, existing_path
from moediff.errors import UserError

REPA_FOLDER = "vae-sd"
FEATURES, LABELS = "features", "labels"  # How fast-DiT's two folders end.


class NpySource(LatentFileSource):
    can_mirror = False

    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        root, self.vae = existing_path(config), required_vae(config, model)
        if (root / REPA_FOLDER / dataset_json.NAME).is_file():
            root /= REPA_FOLDER
        self.label_folder: Path | None = None
        if root.is_file() or (root / dataset_json.NAME).is_file():
            files = list_labelled(
                root, Wanted((".npy",), "latent", ".npy", model.condition == "label"), config
            )
            if isinstance(files.classes, list):  # They were taken for class folders.
                raise UserError(
                    f'{root / dataset_json.NAME} has no key "labels", so it is not EDM2\'s. Check data.path.'
                )
        else:
            folders = features, self.label_folder = _fast_dit_folders(root)
            files = FileList(features, stored_index("fast-DiT", folders, lambda: _index_pairs(*folders)))
        super().__init__(config, model, files)

    def describe_files(self) -> str:
        return f" (labels from {self.label_folder})" if self.label_folder else super().describe_files()

    def read_values(self, index: int, size: Size, view: View) -> Sample:
        content, path = self.files.read(index)
        wanted = self.model.shape if self.label_folder else self.moments_shape

        def check(shape: tuple[int, ...]) -> None:
            is_batch_of_one = len(shape) == 4 and shape[0] == 1
            self.require_shape(path, "latent", shape[is_batch_of_one:], [wanted])

        with decoding(path):
            values = read_floats(io.BytesIO(content), "latent", check).reshape(wanted)
        if self.label_folder:
            return self.scaled_already(values)
        mean, std = np.split(values, 2)
        if std.min() < 0:
            raise UserError(
                f"{path} should hold a mean and a std, as EDM2's latents do, but its second half has "
                "negative values. If that is a log-variance, encode the images again with `moediff cache`."
            )
        return Sample(mean, std)


def _fast_dit_folders(root: Path) -> tuple[Path, Path]:
    """`root` is the folder of the features, or its parent."""

    def labels_of(features: Path) -> Path:
        return features.with_name(features.name.removesuffix(FEATURES) + LABELS)

    root = Path(os.path.normpath(root.absolute())) if root.name in ("", "..") else root
    is_features = root.name.endswith(FEATURES) and labels_of(root).is_dir()
    found = [root] if is_features else sorted(root.glob(f"*{FEATURES}"))
    if len(found) > 1:
        raise UserError(
            f"{root} holds both {found[0].name} and {found[1].name}. "
            f"Choose one, as in {as_override('data.path', found[0])}."
        )
    if not (found and labels_of(found[0]).is_dir()):
        raise UserError(
            f"{root} has no {dataset_json.NAME}, as EDM2's and REPA's latents have, and no pair of folders "
            "such as imagenet256_features and imagenet256_labels, as fast-DiT's have. Check data.path."
        )
    return found[0], labels_of(found[0])


def _index_pairs(features: Path, labels: Path) -> Index:
    skipped = SkippedFiles()
    names = sorted(files_in(features, (".npy",), skipped, "latent"), key=natural_order)
    if not names:
        raise UserError(f"{features} has no .npy files. Check data.path.")
    labelled = set(files_in(labels, (".npy",), skipped, "label"))
    if bare := set(names) - labelled:
        raise UserError(
            f"{len(bare):,} latent(s) have no label of the same name in {labels}, such as "
            f"{features / min(bare)}. Remove them, or extract the features again."
        )
    for name in sorted(labelled.difference(names)):
        skipped.add("are labels with no latent of the same name", labels / name)
    values = np.array(read_each("labels", lambda name: _read_label(labels / name), names), dtype="<i4")
    digest = hashlib.sha256(os.fsencode(composed("\0".join(names))) + values.tobytes())
    watched = watching(labels / name for name in spot_checked(names))
    return pack_names([names]) | {"labels": values} | pack_fingerprint(digest) | skipped.packed() | watched


def _read_label(path: Path) -> int:
    file = io.BytesIO(read_file(path))
    with decoding(path):
        shape, _, dtype = read_header(file)
        file.seek(0)
        is_number = shape in ((), (1,), (1, 1)) and dtype.kind in "iu"
        label = int(npy.read_array(file, allow_pickle=False).item()) if is_number else -1
    if not 0 <= label < MAX_CLASSES:
        raise UserError(
            f"{path} should hold one label, a whole number from 0 to {MAX_CLASSES - 1:,}. "
            "Extract the features again, with one image in each file."
        )
    return label
