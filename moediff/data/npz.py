"""The latent caches of the ProMoE and DiffMoE repositories: class folders with an npz file an image."""

import io
import zipfile
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy

from moediff.data.listing import ClassFolders
from moediff.data.npy import read_header
from moediff.data.source import Shape, spell_shape
from moediff.data.unreadable import decoding
from moediff.data.vae import Vae
from moediff.errors import UserError

ARRAY_NAMES = ("latent", "moments")  # ProMoE's and DiffMoE's. The mirrored image's ends in `_flip`.
LOG_VARIANCE_RANGE = (-30, 20)  # As diffusers clamps it.


class NpzSource(ClassFolders):
    noun, usual_suffix = "latent", ".npz"

    def __init__(self, root: Path, shape: Shape, vae: Vae, max_unreadable: float) -> None:
        super().__init__(root, (".npz",), max_unreadable)
        self.shape, self.vae = shape, vae

    def read_exactly(self, index: int, mirrored: bool) -> tuple[np.ndarray, np.ndarray]:
        path, content = self.file_at(index)
        with decoding(path):
            values = self._array(path, content, mirrored).astype(np.float32, copy=False)
            if not np.isfinite(values).all():
                raise ValueError("some of its values are not finite")
        if values.shape == self.shape:
            # DiffMoE hands these to its model as they are, so they are drawn and scaled already.
            return self.vae.unscaled(torch.tensor(values)).numpy(), np.zeros_like(values)
        mean, log_variance = np.split(values, 2)
        return mean, np.exp(0.5 * log_variance.clip(*LOG_VARIANCE_RANGE))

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
                # The header first, so that nothing of another size is unpacked.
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
