"""From the `data` section to a data set."""

from pathlib import Path

from moediff.data.arrays import digits_source
from moediff.data.cache.manifest import continuing_cache
from moediff.data.cache.source import CacheSource
from moediff.data.cifar import cifar_source
from moediff.data.config import DataConfig, VaeConfig
from moediff.data.folder import FolderSource
from moediff.data.idx import idx_source, idx_test_source
from moediff.data.npz import NpzSource
from moediff.data.source import Shape, Source
from moediff.data.synthetic import SyntheticSource
from moediff.data.text.config import TextDataConfig
from moediff.data.tiny_imagenet import TinyImageNetSource
from moediff.data.vae import Vae
from moediff.data.webdataset import WebDatasetSource
from moediff.errors import UserError, explain_os_errors
from moediff.files import user_path


def open_source(config: DataConfig, shape: Shape, synthetic_classes: int, vae: Vae | None = None) -> Source:
    """A source for a model whose samples have `shape`. With a VAE, images come at the size it needs."""
    if config.kind == "synthetic":
        return SyntheticSource(shape, synthetic_classes)
    if config.kind in ("cache", "npz"):
        return _open_latents(config, shape, vae)
    return _open_images(config, shape if vae is None else vae.image_shape(shape))


def vae_for(data: DataConfig | TextDataConfig, vae: VaeConfig | None) -> VaeConfig | None:
    """A cache of the first release keeps the scaling that it was made for."""
    if vae is None or data.kind not in ("cache", "captioned_cache"):
        return vae
    return continuing_cache(user_path(str(data.path)), data, vae)[1]


def open_test_source(config: DataConfig, shape: Shape) -> Source | None:
    """The test split, for the kinds that have one. No image stands in for an unreadable one."""
    if config.kind in ("cifar10", "cifar100"):
        return cifar_source(config.kind, existing_path(config), shape, is_test=True)
    if config.kind == "tiny_imagenet":
        return TinyImageNetSource(existing_path(config), shape, 0, is_test=True, reading=config.reading)
    return idx_test_source(existing_path(config), shape) if config.kind == "idx" else None


def _open_latents(config: DataConfig, shape: Shape, vae: Vae | None) -> Source:
    path = existing_path(config)
    if vae is None:
        raise UserError(
            f"data.kind={config.kind} holds latents, but the config has no vae section. "
            f"Name the VAE that made {path}, as in vae.path={VaeConfig().path}."
        )
    if config.kind == "cache":
        return CacheSource(path, shape, vae)
    vae.image_shape(shape)  # Refuses a VAE with other channels.
    return NpzSource(path, shape, vae, config.max_unreadable)


def _open_images(config: DataConfig, shape: Shape) -> Source:
    if shape[0] not in (1, 3):
        raise UserError(
            f"data.kind={config.kind} holds images, but model.in_channels is {shape[0]}. "
            "Set it to 1 for grey or 3 for colour, or add a vae section."
        )
    if config.kind == "digits":
        return digits_source(shape)
    if config.kind == "webdataset":  # Its path may be a pattern.
        return WebDatasetSource(user_path(str(config.path)), shape, config.max_unreadable, config.reading)
    if config.kind == "folder":
        return FolderSource(existing_path(config), shape, config.max_unreadable, config.reading)
    if config.kind in ("cifar10", "cifar100"):
        return cifar_source(config.kind, existing_path(config), shape, is_test=False)
    if config.kind == "tiny_imagenet":
        return TinyImageNetSource(existing_path(config), shape, config.max_unreadable, False, config.reading)
    return idx_source(existing_path(config), shape)


def existing_path(config: DataConfig | TextDataConfig) -> Path:
    path = user_path(str(config.path))
    with explain_os_errors(f"read data.path {path}"):
        if not path.exists():
            cure = " Make it with `moediff cache`." if config.kind in ("cache", "captioned_cache") else ""
            raise UserError(
                f"data.path is {path}, which does not exist (the working folder is {Path.cwd()}).{cure}"
            )
    return path
