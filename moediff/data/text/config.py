"""The `text_encoder` section, and the `data` section of text-to-image runs."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from moediff.config.section import Section


class TextEncoderConfig(Section):
    path: str | None = None  # An encoder, or a diffusers pipeline that holds one or two.
    max_length: PositiveInt | None = None


class TextDataConfig(Section):
    kind: Literal["captioned_digits", "captioned_folder", "metadata", "pixart"]
    path: str | None = None
    flip: bool = False
    workers: NonNegativeInt = 0
