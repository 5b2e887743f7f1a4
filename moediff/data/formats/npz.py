"""`data.kind=npz`: the latent caches of ProMoE and DiffMoE, with one npz file per image in class folders."""

import io
import zipfile
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy

from moediff.data.config import DataConfig, VaeConfig
from moediff.data.files.listing import ClassFolders
from moediff.data.files.npy import read_header
from moediff.data.files.unreadable import decoding, read_file
from moediff.data.listed_source import ListedSource
from moediff.data.shapes import Size, spell_shape
from moediff.data.source import ModelInput, Sample, View, existing_path
from moediff.errors import UserError

ARRAY_NAMES = ("latent", "moments")  # ProMoE's and DiffMoE's. A mirrored image's array ends in `_flip`.
LOG_VARIANCE_RANGE = (-30, 20)  # As diffusers clamps it.


class NpzSource(ListedSource):
    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        root = existing_path(config)
        if model.vae is None:
            raise UserError(
                "data.kind=npz holds latents, but the config has no vae section. "
                f"Name the VAE that made {root}, as in vae.path={VaeConfig().path}."
            )
        model.vae.image_shape(model.shape)  # It refuses a VAE with another number of channels.
        self.shape, self.vae = model.shape, model.vae
        self.files = files = ClassFolders(root, (".npz",), "latent", ".npz")
        super().__init__(
            config, model, len(files), files.fingerprint, labels=files.labels, class_names=files.class_names
        )

    def read_values(self, index: int, size: Size, view: View) -> Sample:
        path = self.files[index]
        content = read_file(path)
        with decoding(path):
            values = self._array(path, content, view.mirrored).astype(np.float32, copy=False)
            if not np.isfinite(values).all():
                raise ValueError("some of its values are not finite")
        if values.shape == self.shape:
            # DiffMoE hands these to its model as they are, so they are sampled and scaled already.
            return Sample(self.vae.unscaled(torch.tensor(values)).numpy(), np.zeros_like(values))
        mean, log_variance = np.split(values, 2)
        return Sample(mean, np.exp(0.5 * log_variance.clip(*LOG_VARIANCE_RANGE)))

    def _array(self, path: Path, content: bytes, mirrored: bool) -> np.ndarray:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            found = [name.removesuffix(".npy") for name in archive.namelist()]
            name = next((name for name in ARRAY_NAMES if name in found), None)
            if name is None:
                raise UserError(
                    f"{path} holds {', '.join(found[:5]) or 'nothing'}, but data.kind=npz reads an array "
                    "named latent or moments. Make a cache with `moediff cache`."
                )
            if mirrored and (name := f"{name}_flip") not in found:
                raise UserError(f"{path} has no array {name}. Train on it with data.flip=false.")
            with archive.open(f"{name}.npy") as file:
                # Check the header first, so that an array of the wrong size is never decompressed.
                shape, _, dtype = read_header(file)
                self._check_shape(path, name, shape)
                if dtype.kind != "f":
                    raise ValueError(f"its {name} holds {dtype} values, not floats")
                file.seek(0)
                return npy.read_array(file, allow_pickle=False)

    def _check_shape(self, path: Path, name: str, shape: tuple[int, ...]) -> None:
        moments = (2 * self.shape[0], *self.shape[1:])
        if shape != moments and not (shape == self.shape and name.startswith("moments")):
            raise UserError(
                f"{path} holds a {name} of {spell_shape(shape)}, but a model of {spell_shape(self.shape)} "
                f"needs {spell_shape(moments)}.\n"
                "Set model.input_size and model.in_channels to match, or use the cache of another image size."
            )
