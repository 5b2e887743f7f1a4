"""What every data set gives: an image or a latent, with a label, captions or neither."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moediff.data.buckets import Buckets
from moediff.data.config import KINDS, ConditionKind, DataConfig
from moediff.data.detection import with_found_kind
from moediff.data.encoders.vae import Vae
from moediff.data.files.unreadable import Substitutes
from moediff.data.shapes import Shape, Size
from moediff.data.workers import warn_once
from moediff.errors import UserError, explain_os_errors
from moediff.files import user_path

Features = dict[str, np.ndarray]  # A text encoder's output for one caption.


class Sample(NamedTuple):
    values: np.ndarray  # float32 [C, H, W]: an image in [-1, 1], or the unscaled mean of its latent.
    std: np.ndarray | None = None  # The latent's standard deviation. An image has none.
    label: int | None = None
    captions: Sequence[str | Features] = ()  # Those that the `View` picked.
    original_size: Size | None = None  # Before resizing. It is always known for a sample with captions.


class View(NamedTuple):
    """The random choices with which a sample is read. Each number is in [0, 1)."""

    mirrored: bool = False
    crop: tuple[float, float] | None = None  # How far from the top and from the left. None is the centre.
    caption: float | None = 0.0  # Picks one of the sample's captions. None reads them all.

    def pick_captions(self, count: int, first_share: float | None) -> Sequence[int]:
        """The first caption has the probability `first_share`. If that is None, all are equally likely."""
        if self.caption is None or count == 1:
            return range(count)
        if first_share is None:
            return [int(self.caption * count)]
        if self.caption < first_share:
            return [0]
        return [min(1 + int((self.caption - first_share) / (1 - first_share) * (count - 1)), count - 1)]


class ModelInput(NamedTuple):
    """What a source needs to know of the network that it feeds."""

    shape: Shape  # The network's default sample shape, in latents if there is a VAE.
    vae: Vae | None = None
    condition: ConditionKind = "label"
    patch_size: int | None = None  # It takes any multiple of this as a side. None if it takes `shape` alone.
    caption_width: int = 0
    num_classes: int = 1  # Only synthetic data use this. Other data bring their own classes.

    @property
    def image_shape(self) -> Shape:
        return self.vae.image_shape(self.shape) if self.vae else self.shape

    @property
    def downscale(self) -> int:
        return self.vae.downscale if self.vae else 1

    def buckets(self, wanted: bool) -> Buckets:
        """`wanted` is `data.buckets`. A network that takes one size gets one bucket."""
        height, width = (side * self.downscale for side in self.shape[1:])
        if not wanted or self.patch_size is None:
            return Buckets.single((height, width))
        return Buckets.table(round((height * width) ** 0.5), self.patch_size * self.downscale)


class Source(ABC):
    """A data set whose samples can be read in any order. Most formats extend `ListedSource`."""

    fingerprint: str  # It differs for other data, and stays the same when the data move to another path.
    fingerprint_covers_images = False  # If not, other images with the same file names share it.
    bucket_of: np.ndarray  # The bucket of each sample.
    num_classes = 0  # 0 if the samples have no labels.
    class_names: list[str] | None = None  # By label, if the data name their classes.
    max_captions = 0  # The most captions that any sample has.
    # Pairs of a number of consecutive samples and how often an epoch shows each. Empty for once each.
    repeats: Sequence[tuple[int, int]] = ()
    pinned_path: str | None = None  # For data on the Hub, `data.path` with the commit that is read.
    can_mirror = True  # False for stored latents without those of the mirrored images.
    stores_images = False  # Whether `read_image` works.
    substitutes: Substitutes | None = None  # None if an unreadable sample cannot be replaced.

    def __init__(self, config: DataConfig, model: ModelInput) -> None:
        self.config, self.model, self.buckets = config, model, model.buckets(config.buckets)

    @classmethod
    def test_split(cls, config: DataConfig, model: ModelInput) -> "Source | None":
        """The format's test split, if it has one."""
        return None

    def __len__(self) -> int:
        return len(self.bucket_of)

    @abstractmethod
    def read(self, index: int, view: View) -> Sample: ...

    def read_image(self, index: int, view: View) -> np.ndarray:
        """The image that a stored latent was made from, as uint8 [C, H, W]."""
        raise NotImplementedError

    def caption(self, index: int) -> str:
        """The text of the sample's first caption, even if `read` gives stored features."""
        return ""

    def describe_files(self) -> str:
        """A remark for the log, if `data.path` does not tell which files are read."""
        return ""


def open_source(config: DataConfig, model: ModelInput) -> Source:
    """Images come at the size that the network needs, or that its VAE needs if it has one."""
    config, _ = with_found_kind(config, model.condition)
    source = _source_class(config, model)(config, model)
    if config.flip and not source.can_mirror:
        raise UserError(f"{config.path} holds no latents of mirrored images. Set data.flip=false.")
    if config.buckets and not source.buckets.are_several:
        warn_once("data.buckets is true, but this network takes one size only, so there is one bucket.")
    return source


def open_test_source(config: DataConfig, model: ModelInput) -> Source | None:
    """The test split, for the kinds that have one. An unreadable image in it is never replaced."""
    return _source_class(config, model).test_split(config.model_copy(update={"max_unreadable": 0.0}), model)


def _source_class(config: DataConfig, model: ModelInput) -> type[Source]:
    config.require_condition(model.condition)
    if not config.gives_latents and (channels := model.image_shape[0]) not in (1, 3):
        raise UserError(
            f"data.kind={config.kind} holds images, but the model takes {channels} channels. "
            "Add a vae section, or set model.in_channels to 1 for grey or 3 for colour."
        )
    module, _, name = KINDS[config.kind].source.rpartition(".")
    return getattr(import_module(f"moediff.data.formats.{module}"), name)


def existing_path(config: DataConfig) -> Path:
    path = user_path(str(config.path))
    with explain_os_errors(f"read data.path {path}"):
        if not path.exists():
            advice = " Make it with `moediff cache`." if config.is_cache else ""
            raise UserError(
                f"data.path is {path}, which does not exist (the working folder is {Path.cwd()}).{advice}"
            )
    return path


def one_bucket(count: int) -> np.ndarray:
    """`bucket_of` for `count` samples of one size. It takes no memory."""
    return np.broadcast_to(np.int32(0), (count,))


def fit_length(features: Features, length: int) -> Features:
    """Truncate T5's features, or pad them with masked copies of their last row, as PixArt does."""
    if "mask" not in features:
        return features
    caption, mask = features["caption"][:length], features["mask"][:length]
    padding = length - len(mask)
    return {"caption": np.pad(caption, ((0, padding), (0, 0)), "edge"), "mask": np.pad(mask, (0, padding))}
