"""The `data`, `vae` and `text_encoder` sections, and the table of data kinds. It does not import torch."""

from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from moediff.config.limits import ImageSide
from moediff.config.schema import BaseDataConfig
from moediff.config.section import Fraction, Section, optional_key
from moediff.errors import UserError, either

ConditionKind = Literal["label", "text", "none"]  # What a network is conditioned on.
SD_SCALING = 0.18215  # Stable Diffusion's. diffusers also saves it with any AutoencoderKL that sets none.


class Kind(NamedTuple):
    """What is known of a `data.kind` without opening it."""

    source: str  # The `Source` class, as "module.Class" within moediff.data.formats.
    keys: tuple[str, ...]  # The keys of `data` that it takes, beyond those that every kind takes.
    labels: bool = False
    captions: bool = False
    latents: bool = False
    needs_path: bool = True


IMAGE_KEYS = ("buckets", "min_bucket_size", "random_crop")
CAPTION_KEYS = (*IMAGE_KEYS, "prompt", "real_prompt_ratio")
FOLDER_KEYS = ("parts", "subfolders", "repeats", "caption_suffix", "caption_from_name", "caption_prefix")
METADATA_KEYS = ("parts", "image_column", "caption_column")
PARQUET_KEYS = ("split", "subset", "image_column", "caption_column", "label_column")
PIXART_KEYS = ("parts", "stored_latents", "stored_captions", "max_ratio")
# A cache accepts the keys of the data that it was made from, so that one config serves both commands.
CACHE_KEYS = (*CAPTION_KEYS, *FOLDER_KEYS, *METADATA_KEYS, *PARQUET_KEYS, *PIXART_KEYS)

KINDS = {
    "auto": Kind("", CACHE_KEYS, labels=True, captions=True),  # moediff/data/detection.py replaces it.
    "cache": Kind("cache.CacheSource", CACHE_KEYS, labels=True, captions=True, latents=True),
    "captioned_cache": Kind("cache.CacheSource", CACHE_KEYS, captions=True, latents=True),
    "captioned_digits": Kind("digits.CaptionedDigitsSource", CAPTION_KEYS, captions=True, needs_path=False),
    "captioned_folder": Kind(
        "captioned_folder.CaptionedFolderSource", CAPTION_KEYS + FOLDER_KEYS, captions=True
    ),
    "cifar10": Kind("cifar.CifarSource", IMAGE_KEYS, labels=True),
    "cifar100": Kind("cifar.CifarSource", IMAGE_KEYS, labels=True),
    "digits": Kind("digits.DigitsSource", IMAGE_KEYS, labels=True, needs_path=False),
    "folder": Kind("folder.FolderSource", (*IMAGE_KEYS, "subfolders"), labels=True),
    "idx": Kind("idx.IdxSource", IMAGE_KEYS, labels=True),
    "metadata": Kind("metadata.MetadataSource", CAPTION_KEYS + METADATA_KEYS, captions=True),
    "npy": Kind("npy.NpySource", (), labels=True, latents=True),
    "npz": Kind("npz.NpzSource", ("subfolders",), labels=True, latents=True),
    "parquet": Kind("parquet.source.ParquetSource", CAPTION_KEYS + PARQUET_KEYS, labels=True, captions=True),
    "pixart": Kind("pixart.PixArtSource", CAPTION_KEYS + PIXART_KEYS, captions=True),
    "synthetic": Kind("synthetic.SyntheticSource", (), labels=True, latents=True, needs_path=False),
    "tiny_imagenet": Kind("tiny_imagenet.TinyImageNetSource", IMAGE_KEYS, labels=True),
    "webdataset": Kind("webdataset.WebDatasetSource", CAPTION_KEYS, labels=True, captions=True),
}

if TYPE_CHECKING:
    KindName = str
else:
    KindName = Literal[tuple(KINDS)]


def kinds_taking(key: str) -> list[str]:
    """The kinds that take this key of `data`. The list is empty for a key that every kind takes."""
    return [name for name, kind in KINDS.items() if key in kind.keys]


class DataConfig(BaseDataConfig):
    kind: Annotated[KindName, BeforeValidator(lambda kind: "auto" if kind is None else kind)] = "auto"
    """The format of the data. `auto` [finds it from the files](2-train/data.md#leaving-out-the-kind)."""
    path: str | None = None
    """Where the data are. For `parquet` it may be a Hugging Face name: `org/name` or `org/name@revision`.
    Default: required, except for `digits`, `captioned_digits` and `synthetic`.
    """
    split: str | None = None
    """The split of a folder or of a Hugging Face data set. Default: `train`."""
    subset: str | None = None
    """The subset of a Hugging Face data set, which its card calls a config. Default: the card's default."""
    subfolders: bool = True
    """Also read the files in subfolders, at any depth."""
    repeats: bool = True
    """Read folder names as kohya does: an epoch shows each image of `10_red fox` 10 times, and "red fox" is
    the caption of those that have none.
    """
    parts: tuple[str, ...] = ()
    """Paths relative to `path`, which are read one after another instead of `path` itself."""
    max_unreadable: Fraction = 0.01
    """The fraction of the samples that may be unreadable, and replaced by others, before the run stops."""

    image_size: ImageSide | None = None
    """The side of an image in pixels; with buckets, that of a square of their area. Default: the model's."""
    flip: bool = False
    """Mirror each image left to right with probability 0.5. Cannot be used with `stored_latents`."""
    random_crop: bool = False
    """Crop at a random place instead of the centre. Cannot be used with stored latents or a cache."""
    buckets: bool = False
    """Use aspect-ratio buckets instead of square crops, if the network takes more than one size."""
    min_bucket_size: PositiveInt = 1
    """Leave out the buckets that have fewer samples than this."""
    posterior: Literal["sample", "mode"] = "sample"
    """Whether to sample each latent from the VAE's posterior, or to take its mode."""

    prompt: str | None = None
    """A caption that replaces every sample's own. Cannot be used with `stored_captions`."""
    real_prompt_ratio: Annotated[float, Field(ge=0, le=1)] | None = None
    """For a sample with several captions, the probability of the first. Default: all are equally likely."""
    caption_suffix: str | None = None
    """The suffix of the caption files. Default: `.txt`, or else `.caption`."""
    caption_from_name: bool = False
    """Take each caption from the file name: `red-fox_3.png` gets "red fox"."""
    caption_prefix: str = ""
    """Text to put before each caption that is taken from a file name."""
    image_column: str = "file_name"
    """The column with the image's path, relative to the metadata file. In parquet it may hold the image,
    and is [found by its type](2-train/data.md#parquet-and-the-hub) while this key has its default.
    """
    caption_column: str = "text"
    """The column with the caption. In JSON and parquet it may hold a list of captions."""
    label_column: str = "label"
    """The column with the class, as a number or a name."""

    stored_latents: bool = False
    """Read PixArt's stored VAE features instead of the images."""
    stored_captions: bool = False
    """Read PixArt's stored T5 features instead of the captions."""
    max_ratio: PositiveFloat = 4.5
    """Leave out images whose height divided by width is larger than this. PixArt-α used 4."""

    @property
    def gives_labels(self) -> bool:
        """Whether this kind can have labels. Whether a given cache or shard does is known once it is open."""
        return KINDS[self.kind].labels

    @property
    def gives_captions(self) -> bool:
        return KINDS[self.kind].captions

    @property
    def gives_latents(self) -> bool:
        """Whether the samples are encoded already. `synthetic` counts, as it suits a model of any shape."""
        return KINDS[self.kind].latents or self.stored_latents

    @property
    def is_nested(self) -> bool:
        """Whether subfolders are read. The first release did not read them."""
        return self.subfolders and self.reading > 1

    @property
    def is_cache(self) -> bool:
        return KINDS[self.kind].source == KINDS["cache"].source

    def require_condition(self, condition: ConditionKind) -> None:
        """Refuse data that cannot give what the network is conditioned on."""
        if condition != "none":
            noun = "labels" if condition == "label" else "captions"
            suitable = [name for name, kind in KINDS.items() if kind.source and getattr(kind, noun)]
            if self.kind not in ("auto", *suitable):
                raise UserError(
                    f"The model is conditioned on {noun}, so data.kind={self.kind} does not suit it. "
                    f"Set data.kind to {either(suitable)}."
                )
        if condition != "text" and (self.prompt, self.real_prompt_ratio) != (None, None):
            key = "prompt" if self.prompt is not None else "real_prompt_ratio"
            raise UserError(f"The model reads no captions, so data.{key} does not apply. Remove it.")

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if KINDS[self.kind].needs_path:
            if not self.path:
                raise ValueError(f"data.kind={self.kind} needs data.path")
        # `synthetic` ignores a path, so that this one override turns any config into a timing run.
        elif self.kind != "synthetic" and self.path:
            raise ValueError(
                f"data.kind={self.kind} reads no files, so it takes no data.path. "
                "Set data.kind to the format of your data"
            )
        return self

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        # A stored config spells out every key, so only a value other than the default counts as set.
        for key, field in DataConfig.model_fields.items():
            if getattr(self, key) != field.default and self.kind not in (kinds_taking(key) or KINDS):
                kinds = [name for name in kinds_taking(key) if KINDS[name].keys != CACHE_KEYS]
                default = {None: "null", (): "[]"}.get(field.default, repr(field.default).lower())
                raise ValueError(
                    f"data.{key} is for data.kind={either(kinds)}, not {self.kind}. "
                    f"Remove it, or set it to {default}"
                )
        if self.random_crop and self.gives_latents:
            raise ValueError("stored latents are cropped already, so data.random_crop must be false")
        if self.is_cache or self.kind == "auto":  # The keys are checked again once the kind is found.
            return self
        if self.flip and self.stored_latents:
            raise ValueError("PixArt stores no latents of mirrored images, so data.flip must be false")
        if self.prompt is not None and self.stored_captions:
            raise ValueError("data.prompt replaces the captions, so data.stored_captions must be false")
        if self.caption_prefix and not self.caption_from_name:
            raise ValueError("data.caption_prefix needs data.caption_from_name=true")
        return self


class VaeConfig(Section):
    path: Annotated[str, Field(min_length=1)] = "stabilityai/sd-vae-ft-mse"
    """A diffusers `AutoencoderKL`, `AutoencoderDC`, `AutoencoderTiny` or `AutoencoderKLQwenImage`: a folder
    or a Hub name.
    """
    subfolder: str | None = None
    """The VAE's folder inside `path`, such as `vae` in a pipeline."""
    scaling: PositiveFloat | None = None
    """The model sees scaling × (latent − the VAE's shift − mean) / std.
    Default: the VAE's own, or 1 where [the std takes its place](2-train/data.md#autoencoders).
    """
    latents_mean: tuple[float, ...] | None = None
    """The mean that is subtracted from each channel of a latent; `[]` for none.
    Default: the VAE's own; none with a cache made by the first release.
    """
    latents_std: tuple[PositiveFloat, ...] | None = None
    """The std by which each channel of a latent is divided; `[]` for none.
    Default: the VAE's own; none with a cache made by the first release.
    """
    statistics: Literal["measured"] | None = optional_key()
    """`measured` takes an unset `latents_mean` and `latents_std` from the latents in the cache.
    Default: they come from the VAE's config.
    """
    fingerprint: str | None = None
    """Checksum of the VAE's weights. A different VAE is refused. Default: filled in."""

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.statistics and self.scaling == SD_SCALING:
            raise ValueError(
                f"measured statistics give the latents a std of 1, which a scaling of {SD_SCALING} would "
                "undo. Set vae.scaling=1"
            )
        return self


class TextEncoderConfig(Section):
    path: str | None = None
    """An encoder with its tokenizer, or a diffusers pipeline, as a folder or a Hugging Face name."""
    max_length: Annotated[int, Field(gt=0, le=4096)] | None = None
    """The number of tokens to which captions are padded or truncated.
    Default: that of stored features or a stored model; otherwise that of the family's pipeline.
    """
    external: str | None = optional_key()
    """The folder or Hugging Face name of an encoder that the pipeline does not hold: HiDream's Llama.
    Default: `meta-llama/Meta-Llama-3.1-8B-Instruct`.
    """
    null_caption: str | None = None
    """A file with the features of the null caption, for training a PixArt without its encoder."""
    fingerprint: str | None = None
    """Checksum of the encoder's weights. A different encoder is refused, unless a new `pixart` run names it
    in `path`. Default: filled in.
    """
