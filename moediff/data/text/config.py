"""The `text_encoder` section, and the `data` section of text-to-image runs."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from moediff.config.schema import BaseDataConfig
from moediff.config.section import Fraction, Section

# The keys that say how one kind is listed. A cache has their result, and passes over them.
KEYS_OF_KINDS = {
    "captioned_folder": ("caption_from_name", "caption_prefix"),
    "metadata": ("image_column", "caption_column"),
    "pixart": ("stored_latents", "stored_captions", "max_ratio"),
}


class TextEncoderConfig(Section):
    path: str | None = None
    """An encoder with its tokenizer, or a diffusers pipeline: a folder or a Hugging Face name."""
    max_length: Annotated[int, Field(gt=0, le=4096)] | None = None
    """Tokens; captions are padded or cut.
    Default: that of stored features or a stored model; otherwise 120 for T5, and CLIP's own (77).
    """
    null_caption: str | None = None
    """For a PixArt with no encoder: a file with the features of the null caption."""
    fingerprint: str | None = None
    """Of the encoder's weights. Another encoder is refused, unless a new `pixart` run names it in `path`.
    Default: filled in.
    """


class TextDataConfig(BaseDataConfig):
    kind: Literal["captioned_cache", "captioned_digits", "captioned_folder", "metadata", "pixart"]
    """The format."""
    path: str | None = None
    """Where the data lie. Default: required, but for `captioned_digits`."""
    parts: tuple[str, ...] = ()
    """Paths from `path`, to be read one after another in its place."""
    max_unreadable: Fraction = 0.01
    """The share of unreadable samples that may be replaced before the run stops."""

    flip: bool = False
    """Mirror half of the images. Not with `stored_latents`."""
    random_crop: bool = False
    """Crop anywhere along the longer side, not at the centre. Not with stored latents or a cache."""
    buckets: bool = False
    """Aspect-ratio buckets in place of squares."""
    min_bucket_size: PositiveInt = 1
    """Leave out buckets with fewer samples."""
    posterior: Literal["sample", "mode"] = "sample"
    """Draw each latent from the VAE's posterior, or take its mode."""

    prompt: str | None = None
    """Replaces every caption. Not with `stored_captions`."""
    real_prompt_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """Where a sample has several captions, the chance of the first. Default: the same for each."""
    caption_from_name: bool = False
    """Caption each image by its name: `red-fox_3.png` gets "red fox"."""
    caption_prefix: str = ""
    """Goes before a caption that is taken from a name."""
    image_column: str = "file_name"
    """Holds the image's path, from the list's folder."""
    caption_column: str = "text"
    """Holds a caption or, in JSON, a list of them."""

    stored_latents: bool = False
    """Read the VAE's features in place of the images."""
    stored_captions: bool = False
    """Read T5's features in place of the captions."""
    max_ratio: PositiveFloat = 4.5
    """Leave out records whose height over width is larger. PixArt-α used 4."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.kind != "captioned_digits" and not self.path:
            raise ValueError(f"data.kind={self.kind} needs data.path")
        if self.kind == "captioned_digits" and (self.path or self.parts):
            raise ValueError(
                "data.kind=captioned_digits reads no files. "
                "Set data.kind to captioned_folder, metadata, pixart or captioned_cache"
            )
        for kind, keys in KEYS_OF_KINDS.items():
            for key in keys if self.kind not in (kind, "captioned_cache") else ():
                if getattr(self, key) != (default := TextDataConfig.model_fields[key].default):
                    raise ValueError(
                        f"data.{key} is for data.kind={kind}, not {self.kind}. "
                        f"Remove it, or set it to {repr(default).lower()}"
                    )
        if self.random_crop and (self.stored_latents or self.kind == "captioned_cache"):
            raise ValueError("stored latents are cropped already, so data.random_crop must be false")
        if self.kind == "captioned_cache":
            return self
        if self.flip and self.stored_latents:
            raise ValueError("PixArt stores no latents of mirrored images, so data.flip must be false")
        if self.prompt is not None and self.stored_captions:
            raise ValueError("data.prompt replaces the captions, so data.stored_captions must be false")
        if self.caption_prefix and not self.caption_from_name:
            raise ValueError("data.caption_prefix needs data.caption_from_name=true")
        return self
