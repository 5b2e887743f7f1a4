"""From the `data` section to a captioned data set."""

from moediff.data.cache.captioned_source import CaptionedCache
from moediff.data.opening import existing_path
from moediff.data.text.buckets import Buckets
from moediff.data.text.config import TextDataConfig
from moediff.data.text.digits import CaptionedDigits
from moediff.data.text.folder import list_folders
from moediff.data.text.metadata import list_metadata
from moediff.data.text.pixart_features import PixArtSource
from moediff.data.text.source import CatalogSource, Reader, TextSource
from moediff.errors import UserError


def open_text_source(config: TextDataConfig, reader: Reader) -> TextSource:
    channels, height, width = reader.image_shape
    if channels not in (1, 3):
        raise UserError(
            f"data.kind={config.kind} holds images, but the model takes {channels} channels. "
            "Add a vae section, or set model.in_channels to 1 for grey or 3 for colour."
        )
    buckets = Buckets.single((height, width))
    if config.buckets:
        patch_pixels = reader.patch_size * height // reader.shape[1]
        buckets = Buckets.table(round((height * width) ** 0.5), patch_pixels)
    if config.kind == "captioned_digits":
        return CaptionedDigits(config, channels, buckets)
    path = existing_path(config)
    if config.kind == "captioned_cache":
        return CaptionedCache(path, config, reader, buckets)
    if config.kind == "pixart":
        return PixArtSource(path, config, reader, buckets)
    list_records = list_metadata if config.kind == "metadata" else list_folders
    return CatalogSource(list_records(path, config), config, channels, buckets)
