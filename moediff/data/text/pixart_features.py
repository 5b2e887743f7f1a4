"""PixArt's data sets, with its stored T5 and VAE features in place of either encoder or of both."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from moediff.data.npy import read_header
from moediff.data.source import spell_shape
from moediff.data.text.buckets import Buckets, Size
from moediff.data.text.config import TextDataConfig
from moediff.data.text.pixart_info import data_folder, feature_names, list_data_info
from moediff.data.text.source import CatalogSource, Features, Reader, View
from moediff.data.unreadable import MAX_FILE_BYTES
from moediff.data.vae import Vae
from moediff.errors import UserError, either, explain_os_errors

# Sigma's names, and then α's, with its spelling. The keys say whether the data have buckets.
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
    def __init__(self, path: Path, config: TextDataConfig, reader: Reader, buckets: Buckets) -> None:
        self.keeps_to_bucket, self.reader = config.stored_latents, reader
        catalog, folder = list_data_info(path, config), data_folder(path)
        super().__init__(catalog, config, reader.image_shape[0], buckets)
        self.latent_folder: Path | None = None
        self.caption_folders: list[Path] = []
        if config.stored_latents:
            if reader.vae is None:
                raise UserError("data.stored_latents needs the VAE that made them. Set vae.path.")
            names = [name.format(reader.image_shape[1]) for name in LATENT_FOLDERS[config.buckets]]
            self.latent_folder = _latent_folder(folder, names, reader.vae)
        else:
            _first_folder(
                catalog.root.parent, [catalog.root.name], "data.path, or set data.stored_latents=true"
            )
        if config.stored_captions:
            cure = "data.path, or set data.stored_captions=false"
            self.caption_folders = [_first_folder(folder, CAPTION_FOLDERS[config.buckets], cure)]
            if catalog.index["caption_counts"].max() > 1:
                cure = "data.path, or set data.real_prompt_ratio=1 to do without the long captions"
                self.caption_folders.append(_first_folder(folder, [LONG_CAPTION_FOLDER], cure))
        self._refuse_shared_names()

    def read_values(self, index: int, size: Size, view: View) -> tuple[np.ndarray, np.ndarray | None, Size]:
        if not (self.latent_folder and (vae := self.reader.vae)):
            return super().read_values(index, size, view)
        wanted = (2 * self.reader.shape[0], size[0] // vae.downscale, size[1] // vae.downscale)
        with (
            self.reading(index, self._file(index, self.latent_folder, ".npy")) as path,
            path.open("rb") as file,
        ):
            moments = _read_array(file, np.float32)
            if moments.shape != wanted:
                raise ValueError(f"it holds {spell_shape(moments.shape)}, not {spell_shape(wanted)}")
        mean, deviation = np.split(moments, 2)
        return mean, deviation, self.catalog[index].size

    def read_captions(self, index: int, view: View) -> Sequence[str | Features]:
        if not self.config.stored_captions:
            return super().read_captions(index, view)
        numbers = view.pick(len(self.catalog[index].captions), self.config.real_prompt_ratio)
        return [self._features(index, self.caption_folders[number]) for number in numbers]

    def _features(self, index: int, folder: Path) -> Features:
        with self.reading(index, self._file(index, folder, ".npz")) as path, zipfile.ZipFile(path) as archive:
            if "caption_feature.npy" not in archive.namelist():
                raise ValueError("it has no array caption_feature")
            with archive.open("caption_feature.npy") as file:
                caption = _read_array(file, np.float16)
            if caption.ndim < 2 or caption.shape[-1] != self.reader.caption_width or not caption.size:
                wanted = f"1×L×{self.reader.caption_width}"
                raise ValueError(f"its caption is {spell_shape(caption.shape)}, and the model reads {wanted}")
            caption = caption.reshape(caption.shape[-2:])
            mask = np.ones(len(caption), dtype=np.int64)
            if "attention_mask.npy" in archive.namelist():
                with archive.open("attention_mask.npy") as file:
                    mask = _read_array(file, np.int64).reshape(len(caption))
        return {"caption": caption, "mask": mask}

    def _file(self, index: int, folder: Path, suffix: str) -> Path:
        files = [folder / f"{name}{suffix}" for name in feature_names(self.catalog[index].path)]
        return next((file for file in files if file.exists()), files[0])

    def _refuse_shared_names(self) -> None:
        """Each folder is listed once, and only if two images have a name in common."""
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


def _latent_folder(parent: Path, names: Sequence[str], vae: Vae) -> Path:
    """The latents of both VAEs have the same shape, so only the folder's name tells them apart."""
    is_sdxl = math.isclose(vae.scaling, SDXL_SCALING, rel_tol=1e-6)
    own, other = names if is_sdxl else names[::-1]
    if (parent / other).is_dir() and not (parent / own).is_dir():
        made_by = "Stable Diffusion's" if is_sdxl else f"SDXL's (scaling {SDXL_SCALING})"
        raise UserError(
            f"{parent / other} holds the latents of another VAE, {made_by}. The model's has the scaling "
            f"{vae.scaling}, and its latents would lie in {own}.\n"
            "Set data.stored_latents=false, or use a model with that VAE."
        )
    return _first_folder(parent, [own], "data.buckets, or set data.stored_latents=false")


def _first_folder(parent: Path, names: Sequence[str], cure: str) -> Path:
    for name in names:
        if (parent / name).is_dir():
            return parent / name
    raise UserError(f"{parent} has no folder {either(names)}. Check {cure}.")


def _read_array(file: IO[bytes], dtype: type) -> np.ndarray:
    """The header first, so that nothing huge is unpacked."""
    shape, _, stored_type = read_header(file)
    if math.prod(shape) * stored_type.itemsize > MAX_FILE_BYTES:
        raise ValueError(f"it holds {spell_shape(shape)} values, and the limit is {MAX_FILE_BYTES >> 20} MiB")
    file.seek(0)
    with np.errstate(over="ignore"):
        values: np.ndarray = npy.read_array(file, allow_pickle=False).astype(dtype, copy=False)
    if not np.isfinite(values).all():
        raise ValueError("some of its values are not finite")
    return values
