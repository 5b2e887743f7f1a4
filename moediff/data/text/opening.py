"""From the `data` section to a captioned data set."""

from pathlib import Path

from moediff.data.source import Shape
from moediff.data.text.buckets import Buckets
from moediff.data.text.config import TextDataConfig
from moediff.data.text.digits import CaptionedDigits
from moediff.data.text.folder import list_folders
from moediff.data.text.source import CatalogSource, TextSource
from moediff.data.vae import Vae
from moediff.errors import UserError, explain_os_errors
from moediff.files import user_path


def open_text_source(config: TextDataConfig, shape: Shape, patch_size: int, vae: Vae | None) -> TextSource:
    """For a model whose samples have `shape`, or about its area, in whole patches."""
    channels, height, width = vae.image_shape(shape) if vae else shape
    if channels not in (1, 3):
        raise UserError(
            f"data.kind={config.kind} holds pictures, but the model takes {channels} channels. "
            "Add a vae section, or set model.in_channels to 1 for grey or 3 for colour."
        )
    buckets = Buckets.single((height, width))
    if config.buckets:
        buckets = Buckets.table(round((height * width) ** 0.5), patch_size * (vae.downscale if vae else 1))
    if config.kind == "captioned_digits":
        return CaptionedDigits(config, channels, buckets)
    return CatalogSource(list_folders(_existing_path(config), config), config, channels, buckets)


def _existing_path(config: TextDataConfig) -> Path:
    path = user_path(str(config.path))
    with explain_os_errors(f"read data.path {path}"):
        if not path.exists():
            cure = " Make it with `moediff cache`." if config.kind == "captioned_cache" else ""
            raise UserError(
                f"data.path is {path}, which does not exist (the working folder is {Path.cwd()}).{cure}"
            )
    return path
