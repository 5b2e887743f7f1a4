"""The `text_encoder` section, and the `data` section of text-to-image runs."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from moediff.config.section import Fraction, Section

# The keys that say how one kind is listed. A cache has their result, and passes over them.
KEYS_OF_KINDS = {
    "captioned_folder": ("caption_from_name", "caption_prefix"),
    "metadata": ("image_column", "caption_column"),
    "pixart": ("stored_latents", "stored_captions", "max_ratio"),
}


class TextEncoderConfig(Section):
    path: str | None = None  # An encoder, or a diffusers pipeline that holds one or two.
    max_length: Annotated[int, Field(gt=0, le=4096)] | None = None
    null_caption: str | None = None
    fingerprint: str | None = None


class TextDataConfig(Section):
    kind: Literal["captioned_cache", "captioned_digits", "captioned_folder", "metadata", "pixart"]
    path: str | None = None
    parts: tuple[str, ...] = ()
    workers: NonNegativeInt = 0
    max_unreadable: Fraction = 0.01

    flip: bool = False
    random_crop: bool = False
    buckets: bool = False
    min_bucket_size: PositiveInt = 1
    posterior: Literal["sample", "mode"] = "sample"

    prompt: str | None = None
    real_prompt_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    caption_from_name: bool = False
    caption_prefix: str = ""
    image_column: str = "file_name"
    caption_column: str = "text"

    stored_latents: bool = False
    stored_captions: bool = False
    max_ratio: PositiveFloat = 4.5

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
            raise ValueError("PixArt stores no latents of mirrored pictures, so data.flip must be false")
        if self.prompt is not None and self.stored_captions:
            raise ValueError("data.prompt replaces the captions, so data.stored_captions must be false")
        if self.caption_prefix and not self.caption_from_name:
            raise ValueError("data.caption_prefix needs data.caption_from_name=true")
        return self
