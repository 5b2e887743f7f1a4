"""Representation alignment in a denoising recipe: its defaults, its teacher and its cost."""

import logging
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from moediff.data.stream import Batch
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.files import user_path
from moediff.models.dit_blocks import Grid
from moediff.recipes.alignment.feature_cache import FeatureCache
from moediff.recipes.alignment.loss import FEATURES, AlignmentLoss
from moediff.recipes.alignment.teacher import Teacher
from moediff.recipes.method_config import RepaConfig
from moediff.recipes.training_data.data import TrainingData

logger = logging.getLogger(__name__)

LOSS_NAME = "repa"
WEIGHTS = {"repa": 0.5, "irepa": 1.0}
PROJECTOR_WIDTH = 2048
LATEST_DEFAULT_BLOCK = 7


class Alignment:
    def __init__(
        self, config: RepaConfig, network: Family, data: TrainingData, route: range, precision: str
    ) -> None:
        """`route` holds the blocks that see only TREAD's kept tokens."""
        if network.hidden_size is None:
            raise UserError(
                f"repa is for a transformer with one stream of image tokens, such as a DiT or a PixArt, "
                f"and not for {network.class_name}. Leave it out."
            )
        self.network, self.hidden_size, self.data = network, network.hidden_size, data
        self.precision = precision
        self.block = _block(config, len(network.blocks(network.build())), route)
        self.weight = config.weight or WEIGHTS[config.variant]
        _check_inputs(config, network, data)

        logger.info("Loading the teacher %s…", config.teacher)
        self.teacher = Teacher(config.teacher)
        if config.teacher_checksum not in (None, self.teacher.checksum):
            raise UserError(
                f"{config.teacher} has the checksum {self.teacher.checksum}, but repa.teacher_checksum is "
                f"{config.teacher_checksum}.\nGive the path of the right teacher."
            )
        self._features: Callable[[Tensor, Grid], Tensor] = self.teacher
        if config.feature_cache:
            self._features = FeatureCache(user_path(config.feature_cache), self.teacher)
        filled = {"block": self.block, "weight": self.weight, "teacher_checksum": self.teacher.checksum}
        if config.variant == "repa":
            filled["projector_width"] = config.projector_width or PROJECTOR_WIDTH
        self.config = config.model_copy(update=filled)

    def new_loss(self) -> AlignmentLoss:
        return AlignmentLoss(self.hidden_size, self.config, self.teacher.width)

    def targets(self, batch: Batch, step: int) -> dict[str, Tensor]:
        """What the loss needs in its batch, after `step` updates."""
        if self.config.has_stopped(step):
            return {}
        images, (height, width) = self.data.clean_images(batch), batch["noise"].shape[2:]
        grid = height // self.network.patch_size, width // self.network.patch_size
        # Stored features serve runs of any precision.
        is_16_bits = images.is_cuda and self.precision != "fp32" and not self.config.feature_cache
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        with torch.autocast(images.device.type, dtype, enabled=is_16_bits):
            return {FEATURES: self._features(images, grid)}

    @cached_property
    def projector_flops(self) -> int:
        """For one token."""
        with torch.device("meta"):
            return self.new_loss().flops_per_token()

    @cached_property
    def teacher_flops(self) -> int:
        """For one sample. It is the cost of a live teacher, also where the features come from a cache."""
        return self.teacher.flops(self.network.tokens_per_sample)


def _block(config: RepaConfig, depth: int, route: range) -> int:
    needs_all_tokens, block = config.variant == "irepa", config.block
    if block is None:
        block = min(max(depth // 3 - 1, 0), LATEST_DEFAULT_BLOCK)
        if needs_all_tokens and block in route and route.start:
            block = route.start - 1
    if block >= depth:
        raise UserError(f"repa.block is {block}, but the model has {depth} block(s), counted from 0.")
    if needs_all_tokens and block in route:
        raise UserError(
            f"iREPA's convolution needs all tokens, but repa.block ({block}) lies in TREAD's route from "
            f"block {route[0]} to {route[-1]}.\nChoose a block outside it, or set repa.variant=repa."
        )
    return block


def _check_inputs(config: RepaConfig, network: Family, data: TrainingData) -> None:
    data.require_images("repa's teacher needs each sample's image")
    channels = data.vae.image_channels if data.vae else network.sample_shape[0]
    if channels not in (1, 3) and data.config.kind != "synthetic":
        raise UserError(f"repa's teacher takes grey or RGB images, but these have {channels} channels.")
    if config.variant == "irepa" and network.tokens_per_sample < 2:
        raise UserError(
            "iREPA normalises over a sample's tokens, and needs at least 2. Set repa.variant=repa."
        )
    if config.feature_cache and (data.config.random_crop or data.config.kind == "synthetic"):
        raise UserError(
            "With data.random_crop or synthetic data no image comes twice, so repa.feature_cache would only "
            "fill the disk. Leave it out."
        )
