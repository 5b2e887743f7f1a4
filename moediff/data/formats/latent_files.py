"""What other projects' latent caches have in common: a file for each image, and no record of the VAE."""

import numpy as np
import torch

from moediff.data.config import DataConfig, VaeConfig
from moediff.data.encoders.vae import Vae
from moediff.data.listed_source import FileSource
from moediff.data.shapes import Shape, spell_shape
from moediff.data.source import ModelInput, Sample
from moediff.errors import UserError


def required_vae(config: DataConfig, model: ModelInput) -> Vae:
    if model.vae is None:
        raise UserError(
            f"data.kind={config.kind} holds latents, but the config has no vae section. "
            f"Name the VAE that made {config.path}, as in vae.path={VaeConfig().path}."
        )
    model.vae.image_shape(model.shape)  # It refuses a VAE with another number of channels.
    return model.vae


class LatentFileSource(FileSource):
    vae: Vae

    @property
    def moments_shape(self) -> Shape:
        channels, height, width = self.model.shape
        return 2 * channels, height, width

    def scaled_already(self, values: np.ndarray) -> Sample:
        """For a latent that was sampled and scaled before it was stored. The model gets it unchanged."""
        return Sample(self.vae.unscaled(torch.tensor(values)).numpy(), np.zeros_like(values))

    def require_shape(self, path: str, name: str, shape: tuple[int, ...], allowed: list[Shape]) -> None:
        if shape not in allowed:
            raise UserError(
                f"{path} holds a {name} of {spell_shape(shape)}, but a model of "
                f"{spell_shape(self.model.shape)} needs {spell_shape(allowed[0])}.\n"
                "Set model.input_size and model.in_channels to match, or use the cache of another image size."
            )
