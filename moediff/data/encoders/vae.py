"""The frozen autoencoder between images and the latents that a model sees."""

import logging
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moediff.checkpoint.checksums import weights_checksum
from moediff.checkpoint.pretrained import check_spare_tensors, limiting_tensors
from moediff.checkpoint.weight_files import fetch_weights
from moediff.data.config import SD_SCALING, VaeConfig
from moediff.data.shapes import Shape
from moediff.errors import UserError, either, explanation
from moediff.files import read_json
from moediff.hub import is_hub_name, open_encoder_repository

logger = logging.getLogger(__name__)

CLASSES = ("AutoencoderKL", "AutoencoderDC", "AutoencoderTiny", "AutoencoderKLQwenImage")
PIXELS_AT_ONCE = 2**21  # 32 images of 256×256, whose activations take a few GiB.
USUAL_SIDE, USUAL_GRID = 256, 16  # The pixels and tokens along a side in ImageNet benchmarks, for advice.


class Vae:
    """One of diffusers' `CLASSES`. It computes in fp32, on the device of its input."""

    def __init__(
        self,
        module: Any,
        scaling: float | None = None,
        latents_mean: Sequence[float] | None = None,
        latents_std: Sequence[float] | None = None,
    ) -> None:
        """Arguments that are None are taken from the module's config."""
        self.module = module.eval().requires_grad_(False)
        self.scaling = float(scaling or module.config.get("scaling_factor", 1))
        self.shift = float(module.config.get("shift_factor") or 0)
        self.latents_mean = _statistic(module, "latents_mean", latents_mean)
        self.latents_std = _statistic(module, "latents_std", latents_std)
        self.has_statistics = bool(self.latents_mean or self.latents_std)
        self.is_measured = False  # Whether the statistics were measured on a cache.
        self.is_like_kl = "block_out_channels" in module.config  # diffusers' pipelines read this key.
        self.has_frames = _has_frames(module)
        if self.has_frames:
            self.downscale, self.image_channels = (
                module.spatial_compression_ratio,
                module.config.input_channels,
            )
        else:
            levels = module.config.get("encoder_block_out_channels") or module.config.block_out_channels
            self.downscale, self.image_channels = 2 ** (len(levels) - 1), module.config.in_channels
        self.channels = _latent_channels(module)
        self._fingerprint: str | None = None
        self._statistics: dict[torch.device, Tensor] = {}

    def image_shape(self, latent_shape: Shape) -> Shape:
        channels, height, width = latent_shape
        self._require_channels(channels)
        return self.image_channels, height * self.downscale, width * self.downscale

    def moments(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Images [B, C, H, W] in [-1, 1] → the unscaled mean and std of their latents."""
        outputs = [self._run(part, "encode") for part in images.split(self._batch_size(images.shape))]
        if "latent_dist" not in outputs[0]:  # It is not variational, and returns the latents alone.
            mean = torch.cat([output[0] for output in outputs])
            return mean, torch.zeros_like(mean)
        parts = [output.latent_dist for output in outputs]
        mean, std = torch.cat([part.mean for part in parts]), torch.cat([part.std for part in parts])
        return self._as_images(mean), self._as_images(std)

    def latents(self, mean: Tensor, std: Tensor, noise: Tensor) -> Tensor:
        """A sample from the posterior, scaled as the model sees it."""
        drawn = mean + std * noise - self.shift
        if self.has_statistics:
            latents_mean, latents_std = self._statistics_on(drawn.device)
            drawn = (drawn - latents_mean) / latents_std
        return self.scaling * drawn

    def unscaled(self, latents: Tensor) -> Tensor:
        """From the model's latents back to the VAE's."""
        latents = latents / self.scaling
        if self.has_statistics:
            latents_mean, latents_std = self._statistics_on(latents.device)
            latents = latents * latents_std + latents_mean
        return latents + self.shift

    def decode(self, latents: Tensor) -> Tensor:
        self._require_channels(latents.shape[1])
        parts = self.unscaled(latents).split(self._batch_size(latents.shape, self.downscale))
        return self._as_images(torch.cat([self._run(part, "decode").sample for part in parts]))

    def scaling_for_new_model(self) -> float:
        """A scaling_factor goes with a std only if the VAE's authors chose the two together.

        Playground's 0.5 is such a choice. diffusers' default is none, and would leave a std of 0.18.
        """
        factor = float(self.module.config.get("scaling_factor", 1))
        own_std = np.ravel(self.module.config.get("latents_std") or ())
        is_chosen = factor != SD_SCALING and np.array_equal(own_std, self.latents_std)
        return factor if is_chosen or not self.latents_std else 1.0

    def fingerprint(self) -> str:
        """A checksum of the weights, which stays the same when the VAE moves to another path."""
        if self._fingerprint is None:
            self._fingerprint = weights_checksum(
                tensor for _, tensor in sorted(self.module.state_dict().items())
            )
        return self._fingerprint

    def module_for_export(self) -> Any:
        """The module, with the scaling and statistics that the model was trained with in its config."""
        if "scaling_factor" in self.module.config or self.scaling != 1:
            self.module.register_to_config(scaling_factor=self.scaling)
        if (
            self.has_statistics
            or self.module.config.get("latents_mean")
            or self.module.config.get("latents_std")
        ):
            mean, std = self._both_statistics()
            applied = self.has_statistics  # diffusers takes both or neither.
            self.module.register_to_config(
                latents_mean=mean if applied else None, latents_std=std if applied else None
            )
        return self.module

    def _require_channels(self, channels: int) -> None:
        if channels != self.channels:
            side = max(1, USUAL_SIDE // self.downscale)
            sizes = f"model.input_size={side} model.patch_size={max(1, side // USUAL_GRID)}"
            raise UserError(
                f"The VAE makes latents of {self.channels} channels, but model.in_channels is {channels}.\n"
                f"For a new model on images of {USUAL_SIDE} pixels, set model.in_channels={self.channels} "
                f"{sizes} vae.scaling=null. A trained model needs the VAE that it was trained with."
            )

    def _batch_size(self, shape: torch.Size, zoom: int = 1) -> int:
        return max(1, PIXELS_AT_ONCE // (shape[2] * shape[3] * zoom**2))

    def _statistics_on(self, device: torch.device) -> Tensor:
        """The mean and the std, [2, C, 1, 1]. They are cached, because a copy to a GPU blocks the host."""
        if device not in self._statistics:
            self._statistics[device] = torch.tensor(self._both_statistics(), device=device)[..., None, None]
        return self._statistics[device]

    def _both_statistics(self) -> tuple[list[float], list[float]]:
        channels = self.channels
        return list(self.latents_mean or [0.0] * channels), list(self.latents_std or [1.0] * channels)

    @torch.no_grad()
    def _run(self, values: Tensor, method: str) -> Any:
        if self.module.device != values.device:
            self.module.to(values.device)
        with torch.autocast(values.device.type, enabled=False):
            given = values.unsqueeze(2) if self.has_frames else values
            return getattr(self.module, method)(given.to(self.module.dtype))

    def _as_images(self, values: Tensor) -> Tensor:
        return values.squeeze(2) if self.has_frames else values


def _has_frames(module: Any) -> bool:
    """Whether it is a VAE for videos, to which an image is a single frame."""
    return "z_dim" in module.config


def _latent_channels(module: Any) -> int:
    return module.config["z_dim" if _has_frames(module) else "latent_channels"]


def _statistic(module: Any, name: str, given: Sequence[float] | None) -> tuple[float, ...]:
    """One value for each channel, or none."""
    own = module.config.get(name) or ()
    try:
        values = np.array(own if given is None else given, dtype=float).flatten()
    except (TypeError, ValueError):
        values = np.array([np.nan])
    channels, lowest = _latent_channels(module), 0 if name == "latents_std" else -np.inf
    if len(values) not in (0, channels) or not (np.isfinite(values) & (values > lowest)).all():
        raise UserError(
            f"The VAE's {name} should be {channels} {'positive' if lowest == 0 else 'finite'} numbers, "
            f"one for each channel, but is {own if given is None else list(given)}. Set vae.{name}."
        )
    if own and not len(values):
        logger.warning(
            "The VAE's %s is not applied: vae.%s is [], as it is for every model and cache made by "
            "an earlier moediff or by upstream's code.",
            name,
            name,
        )
    return tuple(values.tolist())


def _new_models_scaling(vae: Vae, given: float | None) -> float:
    suitable = vae.scaling_for_new_model()
    if given == SD_SCALING != suitable:  # The presets set it, and it stays when vae.path is overridden.
        logger.warning(
            "vae.scaling is %s, which is for Stable Diffusion's VAE. This one needs %s, "
            "which a new run gets with vae.scaling=null.",
            given,
            suitable,
        )
    elif given is None and suitable != vae.scaling:
        logger.info("The VAE's scaling_factor is not applied, as latents_std normalises the latents.")
    return given or suitable


def load_vae(config: VaeConfig, is_for_new_model: bool = False) -> tuple[Vae, VaeConfig]:
    """The VAE, and `config` with its scaling, its fingerprint and any Hub commit filled in.

    Unless it `is_for_new_model`, an unset scaling is the VAE's scaling_factor, as in diffusers' pipelines.
    """
    import diffusers  # It is slow to import, and training on pixels does not need it.

    if config.statistics and config.latents_std is None:
        raise UserError(
            "vae.statistics=measured takes the statistics from a cache. Make one with `moediff cache` and "
            "train with data.kind=cache, or give vae.latents_mean and vae.latents_std."
        )
    try:
        repository, subfolder = open_encoder_repository(config.path), config.subfolder or ""
        if not repository.fetch(PurePosixPath(subfolder, "config.json").as_posix()):
            raise UserError(f"It has no {PurePosixPath(subfolder, 'config.json')}.")
        folder = repository.folder.resolve() / subfolder
        settings, weights = read_json(folder / "config.json"), fetch_weights(repository, subfolder)
        class_name = settings["_class_name"] if settings.get("_class_name") in CLASSES else CLASSES[0]
        with limiting_tensors():
            module, report = getattr(diffusers, class_name).from_pretrained(
                folder, **weights.arguments, low_cpu_mem_usage=False, output_loading_info=True
            )
        check_spare_tensors(sorted(report["unexpected_keys"]), config.path, bool(config.fingerprint))
    except Exception as error:  # diffusers and the hub report a missing model in many ways.
        raise UserError(
            f"Cannot load the VAE {config.path}. {explanation(error)}.\n"
            f"Set vae.path to the folder or the Hugging Face name of a diffusers {either(CLASSES)}."
        ) from error
    if report["missing_keys"]:
        raise UserError(
            f"{config.path} is not a complete {class_name}: it lacks {report['missing_keys'][0]}."
        )

    vae = Vae(module, config.scaling, config.latents_mean, config.latents_std)
    vae.is_measured = config.statistics == "measured"
    if is_for_new_model:
        vae.scaling = _new_models_scaling(vae, config.scaling)
    fingerprint = vae.fingerprint()
    if config.fingerprint not in (None, fingerprint):
        raise UserError(
            f"{config.path} is not the VAE that this run was made with: its weights have the fingerprint "
            f"{fingerprint}, and vae.fingerprint is {config.fingerprint}.\nGive the path of the right one."
        )
    filled = {key: getattr(vae, key) for key in ("scaling", "latents_mean", "latents_std")}
    path = repository.origin if is_hub_name(repository.origin) else config.path
    return vae, config.model_copy(update={**filled, "fingerprint": fingerprint, "path": path})
