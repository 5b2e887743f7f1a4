"""`data.kind=pixart`: PixArt's data_info.json with its images, or with its stored T5 and VAE features."""

import math
import os
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from numpy.lib import format as npy

from moediff.data.config import DataConfig
from moediff.data.encoders.vae import Vae
from moediff.data.files.catalog import Catalog, Record, listed_path, listed_size, pack_records
from moediff.data.files.index import Index, stored_index
from moediff.data.files.npy import read_header
from moediff.data.files.text_files import clean_caption, parse_json, read_text
from moediff.data.files.unreadable import MAX_FILE_BYTES
from moediff.data.listed_source import CatalogSource, listed_file
from moediff.data.shapes import Size, spell_shape
from moediff.data.source import Features, ModelInput, Sample, View, existing_path
from moediff.data.workers import warn_once
from moediff.errors import UserError, either, explain_os_errors
from moediff.files import user_path

# By `data.buckets`: the folder of PixArt-Σ, and then that of PixArt-α, which misspells "features".
LATENT_FOLDERS = {
    True: ("img_sdxl_vae_features_{}resolution_ms_new", "img_vae_fatures_{}_multiscale/ms"),
    False: ("img_sdxl_vae_features_{}resolution_new", "img_vae_features_{}resolution/noflip"),
}
CAPTION_FOLDERS = {
    True: ("caption_features_new", "caption_features", "caption_feature_wmask"),
    False: ("caption_features_new", "caption_feature_wmask", "caption_features"),
}
LONG_CAPTION_FOLDER = "sharegpt4v_caption_features_new"
SDXL_SCALING = 0.13025  # Sigma has SDXL's VAE, and α has Stable Diffusion's.


class PixArtSource(CatalogSource):
    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        self.replaces_within_bucket, path = config.stored_latents, existing_path(config)
        catalog, folder = list_data_info(path, config), data_folder(path)
        super().__init__(config, model, catalog)
        self.can_mirror = not config.stored_latents
        self.latent_folder: Path | None = None
        self.caption_folders: list[Path] = []
        if config.stored_latents:
            if model.vae is None:
                raise UserError("data.stored_latents needs the VAE that made them. Set vae.path.")
            names = [name.format(model.image_shape[1]) for name in LATENT_FOLDERS[self.buckets.are_several]]
            self.latent_folder = _latent_folder(folder, names, model.vae)
        else:
            _first_folder(
                catalog.root.parent, [catalog.root.name], "data.path, or set data.stored_latents=true"
            )
        if config.stored_captions:
            if model.condition != "text":
                raise UserError("The model reads no captions. Set data.stored_captions=false.")
            advice = "data.path, or set data.stored_captions=false"
            self.caption_folders = [_first_folder(folder, CAPTION_FOLDERS[self.buckets.are_several], advice)]
            if catalog.index["caption_counts"].max() > 1:
                advice = "data.path, or set data.real_prompt_ratio=1 to do without the long captions"
                self.caption_folders.append(_first_folder(folder, [LONG_CAPTION_FOLDER], advice))
        if self.catalog.index["is_shared"].any():
            folders = [folder for folder in (self.latent_folder, *self.caption_folders) if folder]
            stored_index(f"unshared {self.catalog.fingerprint}", folders, self._refuse_shared_names)

    def describe_files(self) -> str:
        used = [str(folder) for folder in (self.latent_folder, *self.caption_folders) if folder]
        return f" (read from {', '.join(used)})" if used else ""

    def read_values(self, index: int, size: Size, view: View) -> Sample:
        if not (self.latent_folder and (vae := self.model.vae)):
            return super().read_values(index, size, view)
        wanted = (2 * self.model.shape[0], size[0] // vae.downscale, size[1] // vae.downscale)
        with (
            self._feature_file(index, self.latent_folder, ".npy") as path,
            path.open("rb") as file,
        ):
            moments = _read_array(file, np.float32)
            if moments.shape != wanted:
                raise ValueError(f"it holds {spell_shape(moments.shape)}, not {spell_shape(wanted)}")
        mean, std = np.split(moments, 2)
        return Sample(mean, std, original_size=self.catalog[index].size)

    def read_captions(self, index: int, view: View) -> Sequence[str | Features]:
        if not self.config.stored_captions:
            return super().read_captions(index, view)
        numbers = view.pick_captions(len(self.catalog[index].captions), self.config.real_prompt_ratio)
        return [self._features(index, self.caption_folders[number]) for number in numbers]

    def _features(self, index: int, folder: Path) -> Features:
        with (
            self._feature_file(index, folder, ".npz") as path,
            zipfile.ZipFile(path) as archive,
        ):
            if "caption_feature.npy" not in archive.namelist():
                raise ValueError("it has no array caption_feature")
            with archive.open("caption_feature.npy") as file:
                caption = _read_array(file, np.float16)
            if caption.ndim < 2 or caption.shape[-1] != self.model.caption_width or not caption.size:
                wanted = f"1×L×{self.model.caption_width}"
                raise ValueError(f"its caption is {spell_shape(caption.shape)}, and the model reads {wanted}")
            caption = caption.reshape(caption.shape[-2:])
            mask = np.ones(len(caption), dtype=np.int64)
            if "attention_mask.npy" in archive.namelist():
                with archive.open("attention_mask.npy") as file:
                    mask = _read_array(file, np.int64).reshape(len(caption))
        return {"caption": caption, "mask": mask}

    def _feature_file(self, index: int, folder: Path, suffix: str) -> AbstractContextManager[Path]:
        record = self.catalog[index]
        files = [folder / f"{name}{suffix}" for name in feature_names(record.path)]
        return listed_file(next((file for file in files if file.exists()), files[0]), record.origin)

    def _refuse_shared_names(self) -> Index:
        """Refuse a feature file whose name fits two images. The index only records that there is none."""
        is_shared, counts = self.catalog.index["is_shared"], self.catalog.index["caption_counts"]
        has_shared = is_shared.any(axis=1)
        uses = [(self.latent_folder, ".npy", has_shared)] if self.latent_folder else []
        uses += [(one, ".npz", has_shared & (counts > n)) for n, one in enumerate(self.caption_folders)]
        for folder, suffix, is_suspect in uses:
            with explain_os_errors(f"list {folder}"):
                present = {file.name for file in folder.iterdir()} if is_suspect.any() else set()
            for index in np.flatnonzero(is_suspect).tolist():
                record = self.catalog[index]
                names = [name + suffix for name in feature_names(record.path)]
                # A path with two folders or more keeps a slash in its first name.
                found = [(folder / name).exists() if "/" in name else name in present for name in names]
                if any(found) and is_shared[index, first := found.index(True)]:
                    raise UserError(
                        f"{folder / names[first]} may belong to {record.path} ({record.origin}) or to "
                        "another image with that name. Rename the images and their features, or make "
                        "features from the images with `moediff cache`."
                    )
        return {"is_checked": np.array([True])}


def data_folder(path: Path) -> Path:
    """The folder with the lists and the features. `path` is that folder or its parent."""
    return path / "InternData" if (path / "InternData").is_dir() else path


def feature_names(path: str) -> tuple[str, str]:
    """The two names that PixArt gives to an image's features: `<folder>_<stem>` and `<stem>`."""
    image = PurePosixPath(path)
    return "_".join(str(image.with_suffix("")).rsplit("/", 1)), image.stem


def list_data_info(path: Path, config: DataConfig) -> Catalog:
    """Its index also has `is_shared` [N, 2]: whether another image has the same `feature_names`."""
    folder = data_folder(path)
    with explain_os_errors(f"read the lists in {folder}"):
        files = [_find_list(folder, name) for name in config.parts or ["data_info.json"]]
        kind = repr(["data_info", folder.absolute(), config.max_ratio, config.real_prompt_ratio == 1])
        index = stored_index(kind, files, lambda: _pack(folder, files, config))
    catalog = Catalog(Path(os.path.normpath(folder.absolute() / ".." / "InternImgs")), index)
    if not len(catalog):
        raise UserError(f"{files[0]} lists no images whose ratio is within data.max_ratio.")
    if left_out := int(index["too_tall"][0]):
        warn_once(f"{left_out:,} record(s) are left out, as their ratio is above data.max_ratio.")
    return catalog


def _find_list(folder: Path, name: str) -> Path:
    for file in (folder / user_path(name), folder / "partition" / name):
        if file.is_file():
            return file
    raise UserError(
        f"There is no {folder / name}. Set data.path to the folder that holds InternData and InternImgs, "
        "and data.parts to the lists in InternData."
    )


def _pack(folder: Path, files: list[Path], config: DataConfig) -> Index:
    listed = [record for file in files for record in _records(folder, file, config)]
    records = [record for record in listed if record.size[0] <= config.max_ratio * record.size[1]]
    names = [feature_names(path) for path in {record.path for record in listed}]
    counts = [Counter(pair[kind] for pair in names) for kind in range(2)]
    is_shared = [
        [count[name] > 1 for count, name in zip(counts, feature_names(record.path), strict=True)]
        for record in records
    ]
    return pack_records(records) | {
        "is_shared": np.array(is_shared, dtype=bool).reshape(-1, 2),
        "too_tall": np.array([len(listed) - len(records)]),
    }


def _records(folder: Path, file: Path, config: DataConfig) -> Iterator[Record]:
    entries, name = parse_json(read_text(file), file), os.path.relpath(file, folder)
    if not isinstance(entries, list):
        raise UserError(f"{file} should hold a list of records, each with path, height, width and prompt.")
    for number, entry in enumerate(entries, 1):
        place = f"{file}, record {number}"
        if not (
            isinstance(entry, dict) and "path" in entry and "prompt" in entry and all(listed_size(entry))
        ):
            raise UserError(f"{place}, needs a path, a prompt, and a height and a width in whole pixels.")
        captions = [clean_caption(entry["prompt"], place)]
        if config.real_prompt_ratio != 1 and (long := clean_caption(entry.get("sharegpt4v"), place)):
            captions.append(long)
        yield Record(
            listed_path(entry["path"], place), captions, f"{name}, record {number}", listed_size(entry)
        )


def _latent_folder(parent: Path, names: Sequence[str], vae: Vae) -> Path:
    """The latents of both VAEs have the same shape, so only the folder's name tells them apart."""
    is_sdxl = math.isclose(vae.scaling, SDXL_SCALING, rel_tol=1e-6)
    own, other = names if is_sdxl else names[::-1]
    if (parent / other).is_dir() and not (parent / own).is_dir():
        made_by = "Stable Diffusion's" if is_sdxl else f"SDXL's (scaling {SDXL_SCALING})"
        raise UserError(
            f"{parent / other} holds the latents of another VAE, {made_by}. The model's has the scaling "
            f"{vae.scaling}, and its latents would be in {own}.\n"
            "Set data.stored_latents=false, or use a model with that VAE."
        )
    return _first_folder(parent, [own], "data.buckets, or set data.stored_latents=false")


def _first_folder(parent: Path, names: Sequence[str], advice: str) -> Path:
    for name in names:
        if (parent / name).is_dir():
            return parent / name
    raise UserError(f"{parent} has no folder {either(names)}. Check {advice}.")


def _read_array(file: IO[bytes], dtype: type) -> np.ndarray:
    """The header is checked first, so that a huge array is never loaded."""
    shape, _, stored_type = read_header(file)
    if math.prod(shape) * stored_type.itemsize > MAX_FILE_BYTES:
        raise ValueError(f"it holds {spell_shape(shape)} values, and the limit is {MAX_FILE_BYTES >> 20} MiB")
    file.seek(0)
    with np.errstate(over="ignore"):
        values: np.ndarray = npy.read_array(file, allow_pickle=False).astype(dtype, copy=False)
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    return values
