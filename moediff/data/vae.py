"""The frozen autoencoder between pictures and the latents that a model sees."""

import warnings
from typing import Any

import torch
from torch import Tensor

from moediff.checkpoint.manifest import weights_checksum
from moediff.data.config import VaeConfig
from moediff.data.source import Shape
from moediff.errors import UserError, summary
from moediff.files import located

PIXELS_AT_ONCE = 2**21  # 32 pictures of 256×256, whose activations take a few GiB.


class Vae:
    """A diffusers `AutoencoderKL` or `AutoencoderTiny`. It computes in fp32, on the device of its input."""

    def __init__(self, module: Any, scaling: float | None = None) -> None:
        self.module = module.eval().requires_grad_(False)
        self.scaling = float(scaling or module.config.scaling_factor)
        self.shift = float(module.config.shift_factor or 0)
        self.is_tiny = type(module).__name__ == "AutoencoderTiny"
        levels = (
            module.config.encoder_block_out_channels if self.is_tiny else module.config.block_out_channels
        )
        self.downscale = 2 ** (len(levels) - 1)
        self._fingerprint: str | None = None

    def image_shape(self, latent_shape: Shape) -> Shape:
        channels, height, width = latent_shape
        if channels != self.module.config.latent_channels:
            raise UserError(
                f"The VAE makes latents of {self.module.config.latent_channels} channels, "
                f"but model.in_channels is {channels}. Set it to match."
            )
        return self.module.config.in_channels, height * self.downscale, width * self.downscale

    def moments(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Pictures [B, C, H, W] in [-1, 1] → the unscaled mean and deviation of their latents."""
        outputs = [self._on(part, "encode") for part in images.split(self._batch_size(images.shape))]
        if self.is_tiny:  # It is not variational.
            mean = torch.cat([output.latents for output in outputs])
            return mean, torch.zeros_like(mean)
        parts = [output.latent_dist for output in outputs]
        return torch.cat([part.mean for part in parts]), torch.cat([part.std for part in parts])

    def latents(self, mean: Tensor, deviation: Tensor, noise: Tensor) -> Tensor:
        """A draw from these moments, scaled as the model sees it."""
        return self.scaling * (mean + deviation * noise - self.shift)

    def decode(self, latents: Tensor) -> Tensor:
        parts = (latents / self.scaling + self.shift).split(self._batch_size(latents.shape, self.downscale))
        return torch.cat([self._on(part, "decode").sample for part in parts])

    def fingerprint(self) -> str:
        """Of the weights, so that it survives a move."""
        if self._fingerprint is None:
            self._fingerprint = weights_checksum(
                tensor for _, tensor in sorted(self.module.state_dict().items())
            )
        return self._fingerprint

    def _batch_size(self, shape: torch.Size, zoom: int = 1) -> int:
        return max(1, PIXELS_AT_ONCE // (shape[2] * shape[3] * zoom**2))

    @torch.no_grad()
    def _on(self, values: Tensor, method: str) -> Any:
        if self.module.device != values.device:
            self.module.to(values.device)
        with torch.autocast(values.device.type, enabled=False):
            return getattr(self.module, method)(values.to(self.module.dtype))


def load_vae(config: VaeConfig) -> tuple[Vae, VaeConfig]:
    """The VAE, and `config` with its scaling and fingerprint filled in."""
    import diffusers  # Slow to import, and runs on pixels do without.

    try:
        warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")  # diffusers passes it.
        source = located(config.path)
        settings = diffusers.AutoencoderKL.load_config(source, subfolder=config.subfolder)
        class_name = (
            "AutoencoderTiny" if settings.get("_class_name") == "AutoencoderTiny" else "AutoencoderKL"
        )
        module, report = getattr(diffusers, class_name).from_pretrained(
            source,
            subfolder=config.subfolder,
            low_cpu_mem_usage=False,
            output_loading_info=True,
        )
    except Exception as error:  # diffusers and the hub report a missing model in many ways.
        raise UserError(
            f"Cannot load the VAE {config.path}. {summary(error)}.\n"
            "Set vae.path to the folder or the Hugging Face name of a diffusers AutoencoderKL."
        ) from error
    if report["missing_keys"]:
        raise UserError(f"{config.path} is no whole {class_name}: it lacks {report['missing_keys'][0]}.")

    vae = Vae(module, config.scaling)
    fingerprint = vae.fingerprint()
    if config.fingerprint not in (None, fingerprint):
        raise UserError(
            f"{config.path} is not the VAE that this run was made with: its weights have the fingerprint "
            f"{fingerprint}, and vae.fingerprint is {config.fingerprint}.\nGive the path of the right one."
        )
    return vae, config.model_copy(update={"scaling": vae.scaling, "fingerprint": fingerprint})
