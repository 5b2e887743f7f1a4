"""`data.kind=npz`: the latent caches of ProMoE and DiffMoE, with one npz file per image in class folders."""

import io
import zipfile

import numpy as np

from moediff.data.config import DataConfig
from moediff.data.files.labelled_folders import Wanted, list_labelled
from moediff.data.files.npy import read_floats
from moediff.data.files.unreadable import decoding
from moediff.data.formats.latent_files import LatentFileSource, required_vae
from moediff.data.shapes import Size
from moediff.data.source import ModelInput, Sample, View, existing_path
from moediff.errors import UserError

ARRAY_NAMES = ("latent", "moments")  # ProMoE's and DiffMoE's. A mirrored image's array ends in `_flip`.
LOG_VARIANCE_RANGE = (-30, 20)  # As diffusers clamps it.


class NpzSource(LatentFileSource):
    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        root, self.vae = existing_path(config), required_vae(config, model)
        super().__init__(
            config, model, list_labelled(root, Wanted((".npz",), "latent", ".npz", True), config)
        )

    def read_values(self, index: int, size: Size, view: View) -> Sample:
        content, path = self.files.read(index)
        with decoding(path):
            values = self._array(path, content, view.mirrored)
        if values.shape == self.model.shape:
            return self.scaled_already(values)  # DiffMoE hands these to its model as they are.
        mean, log_variance = np.split(values, 2)
        return Sample(mean, np.exp(0.5 * log_variance.clip(*LOG_VARIANCE_RANGE)))

    def _array(self, path: str, content: bytes, mirrored: bool) -> np.ndarray:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            found = [name.removesuffix(".npy") for name in archive.namelist()]
            name = next((name for name in ARRAY_NAMES if name in found), None)
            if name is None:
                raise UserError(
                    f"{path} holds {', '.join(found[:5]) or 'nothing'}, but data.kind=npz reads an array "
                    "named latent or moments. Make a cache with `moediff cache`."
                )
            shapes = [self.moments_shape, self.model.shape] if name == "moments" else [self.moments_shape]
            if mirrored and (name := f"{name}_flip") not in found:
                raise UserError(f"{path} has no array {name}. Train on it with data.flip=false.")
            with archive.open(f"{name}.npy") as file:
                return read_floats(file, name, lambda shape: self.require_shape(path, name, shape, shapes))
