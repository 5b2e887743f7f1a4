"""`moediff.Family`: everything that the rest of moediff needs to know about one kind of network."""

import copy
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader, reader_of
from moediff.checkpoint.safetensors_file import TensorType
from moediff.config.own_settings import settings_schema
from moediff.config.section import Section, flatten, validate
from moediff.data.config import TextEncoderConfig
from moediff.data.shapes import Shape, Size
from moediff.distributed.randomness import seeded_globals
from moediff.errors import UserError
from moediff.families.base.conditioning import Conditioning, LabelConditioning, NoConditioning
from moediff.families.base.costs import Costs, TracedCosts
from moediff.families.base.layout import Layout, Shapes
from moediff.kernels.names import KernelName
from moediff.models.modules import (
    first_names,
    frozen_names,
    innermost_blocks,
    is_fixed_table,
    require_module,
    take_weights,
)
from moediff.moe.config import BaseMoEConfig
from moediff.moe.layer import moe_layers
from moediff.seeding import random_stream

if TYPE_CHECKING:
    from moediff.families.base.stored import StoredModel, Usage

logger = logging.getLogger(__name__)

Exporter = Callable[["StoredModel", Path], None]


class Family(ABC):
    """A subclass is a kind of network. An instance is one such network: a class name and its arguments.

    A user's subclass gives `Settings` (the keys of the config's `model`), `sample_shape` and `model()`, and
    may set `condition`. The other members are internal, and their defaults suit any plain torch model.
    """

    # The model is called as model(x, t, labels), or as model(x, t) with "none".
    condition: Literal["label", "text", "none"] = "label"

    is_built_in: ClassVar[bool] = False
    # Whether the model maps noisy samples to an objective's target, so that our solvers can run it.
    is_denoiser = True
    default_objective: ClassVar[str] = "flow"
    # The keys of `model` that may differ from those of `init_from`. None leaves the check to `warm_start`.
    changeable_keys: ClassVar[tuple[str, ...] | None] = ()
    output_weight: ClassVar[str | None] = None  # A tensor that is zero until the network has been trained.
    takes_any_size: ClassVar[bool] = False  # Any height and width in whole patches, as buckets need.
    takes_controlnet: ClassVar[bool] = False
    has_decoder_blocks: ClassVar[bool] = False  # Whether `moediff probe` can read its features.
    uses_moediff_pipeline: ClassVar[bool] = False  # Whether it is exported as a `MoEDiffPipeline`.
    component: ClassVar[str] = "transformer"  # Its name in a diffusers pipeline, and in an adapter's file.
    default_caption_tokens: ClassVar[int] = 0
    drawn_inputs: ClassVar[tuple[str, ...]] = ()  # The keys that `draw` returns.

    def __init__(self, class_name: str, architecture: Mapping[str, Any]) -> None:
        self.class_name, self.architecture = class_name, dict(architecture)
        self.size: Size | None = None  # Set by `at_size`.

    def __eq__(self, other: object) -> bool:
        mine = self.class_name, self.architecture
        return isinstance(other, Family) and mine == (other.class_name, other.architecture)

    # What a user's family defines

    @property
    @abstractmethod
    def sample_shape(self) -> Shape:
        """The channels, height and width of what the model denoises."""

    @abstractmethod
    def model(self) -> nn.Module:
        """A new model with its initial weights, on the CPU. The global generators are seeded for it."""

    @cached_property
    def settings(self) -> Any:
        """The config's `model` section."""
        return validate(self.schema(), self.model_keys())

    # Between the `model` section and a network

    @classmethod
    def schema(cls) -> type[Section]:
        return settings_schema(cls)

    @classmethod
    def from_settings(cls, settings: Any) -> Self:
        return cls(f"{cls.__module__}.{cls.__name__}", settings.model_dump(mode="json"))

    @classmethod
    def default_sections(cls, objective: str) -> Mapping[str, Mapping[str, Any]]:
        """The keys of `objective` and `sample` whose defaults are different for this family."""
        return {}

    def model_keys(self) -> dict[str, Any]:
        """The `model` section that describes this network."""
        return self.architecture

    def with_settings(self, settings: Any) -> Self:
        """This stored network, with the changes that a run's `model` section makes to it."""
        return self.from_settings(settings)

    def spelt_out(self, settings: Any) -> Any:
        """`settings` as a run stores them, with the defaults of any user's classes written out."""
        return settings

    def with_arguments(self, **changes: Any) -> Self:
        return type(self)(self.class_name, self.architecture | changes)

    def at_size(self, height: int, width: int) -> Self:
        """The same network, for a run whose samples have another size."""
        resized = copy.copy(self)
        resized.size = height, width
        return resized

    def changes_since(self, stored: Mapping[str, Any]) -> list[str]:
        """The arguments that differ from the `stored` ones. Either side may leave defaults out.

        Comparing shapes is not enough, because some arguments, such as the number of heads, change none.
        """
        now = json.loads(json.dumps(self.architecture))
        return [
            f"the network's {key} was {value} and is now {now[key]}"
            for key, value in stored.items()
            if now.get(key, value) != value
        ]

    # Facts about the network

    @property
    def num_classes(self) -> int:
        """The label after the last class is the null label. A network that takes no labels has 0."""
        if self.condition != "label":
            return 0
        if "num_classes" not in self.architecture:
            raise UserError(f"{self.class_name} takes labels, so its Settings needs `num_classes: int = 1`.")
        return self.architecture["num_classes"]

    @property
    def condition_dropout(self) -> float:
        """How often training from scratch replaces the condition by the null one."""
        return 0 if self.condition == "none" else 0.1

    @property
    def patch_size(self) -> int:
        return self.architecture.get("patch_size", 1)

    @property
    def hidden_size(self) -> int | None:
        """The width of the tokens between blocks, if there is just one."""
        return self.architecture.get("hidden_size")

    @property
    def shape_in_use(self) -> Shape:
        """`sample_shape`, or the one that `at_size` has set."""
        return (self.sample_shape[0], *self.size) if self.size else self.sample_shape

    @property
    def tokens_per_sample(self) -> int:
        """Kernels are timed at this size."""
        _, height, width = self.shape_in_use
        return height * width // self.patch_size**2

    @property
    def kernel(self) -> KernelName:
        """The backend that the network's own settings ask for."""
        return "auto"

    @cached_property
    def moe(self) -> BaseMoEConfig | None:
        found = [layer.config for layer in moe_layers(self._outline)]
        if any(config != found[0] for config in found):
            raise UserError("The MoE layers of one model need the same `moe` settings.")
        return next(iter(found), None)

    @property
    def own_classes(self) -> list[str]:
        """The paths of the user's classes that building the network imports."""
        return [self.class_name]

    def describe(self) -> str:
        return self.class_name

    def training_flops(self) -> int:
        """FLOPs of one sample, forward and backward. It is 0 if only a traced pass could count them."""
        return 0

    def routable_blocks(self) -> int:
        """The number of blocks, if the model takes TREAD's `route` as an argument."""
        raise UserError(f"tread is for a DiT, and {self.class_name} cannot skip tokens. Leave it out.")

    def flops_saved(self, blocks: range, tokens: int) -> int:
        """How much `training_flops` falls if these `blocks` get only this many `tokens`."""
        raise NotImplementedError

    def costs(self, caption_tokens: int, kernel: KernelName) -> Costs:
        """For `moediff plan`."""
        return TracedCosts.of_denoiser(self.new_model(0), self.conditioning(), self.sample_shape)

    def shape_for(self, image_size: int | None, downscale: int, key: str) -> Shape:
        """The shape of a sample, for images with this side. `key` is where the config gives that."""
        channels, height, width = self.sample_shape
        if image_size is None or (image_size, image_size) == (height * downscale, width * downscale):
            return channels, height, width
        if not self.takes_any_size:
            raise UserError(
                f"{key} is {image_size}, but this {self.class_name} takes only images of "
                f"{height * downscale}×{width * downscale}. Remove it."
            )
        if image_size % (unit := self.patch_size * downscale):
            raise UserError(f"{key} is {image_size}, but this model needs a multiple of {unit}.")
        return channels, image_size // downscale, image_size // downscale

    # Building it

    def build(self) -> Any:
        """A new model with its parameters on the meta device."""
        return copy.deepcopy(self._outline)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        state = self._outline.state_dict()
        return {name: tuple(state[name].shape) for name in self.saved_names}

    @cached_property
    def saved_names(self) -> dict[str, str]:
        """The name in checkpoints of each tensor in the state dict. Tied tensors share one."""
        return first_names(self._outline)

    def trained_names(self) -> list[str]:
        """The tensors that have an EMA."""
        model = self._outline
        trained = (name for name, weight in model.named_parameters() if weight.requires_grad)
        return [name for name in trained if not is_fixed_table(model, name)]

    def initial_weights(self, seed: int) -> RangeReader:
        """The weights depend on the seed alone, so every rank and layout starts from the same model."""
        return reader_of(take_weights(self.new_model(seed)))

    def warm_start(self, stored: "StoredModel", seed: int, class_names: Sequence[str] | None) -> RangeReader:
        """Initial weights from `stored`. Tensors that it lacks start as in a new network."""
        stored.require_same_shapes(self)
        old, new = flatten(stored.network.model_keys()), flatten(self.model_keys())
        for key in old:
            if key.partition(".")[0] in (self.changeable_keys or ()) and old[key] != new.get(key, old[key]):
                logger.info("model.%s was %s and is now %s.", key, old[key], new[key])
        if self.shapes.keys() <= stored.shapes.keys():
            return stored.read
        fresh = self.initial_weights(seed)
        return lambda name, start, stop: (stored.read if name in stored.shapes else fresh)(name, start, stop)

    def checkpoint_reader(self, read: RangeReader) -> RangeReader:
        """A reader of every tensor in the state dict, from one that has only what checkpoints hold."""
        return lambda name, start, stop: read(self.saved_names[name], start, stop)

    def load(self, state: Mapping[str, Tensor]) -> Any:
        model = self.new_model(0)
        model.load_state_dict(state, strict=False)  # `state` lacks only empty tensors and extra state.
        return model

    def file_config(self) -> dict[str, Any]:
        """The config.json of a diffusers folder."""
        return {"_class_name": self.class_name, **self.architecture}

    def file_types(self, dtype: torch.dtype) -> dict[str, TensorType]:
        """The `file_shapes`, for weights in `dtype`. Buffers, such as thresholds, are never rounded."""
        own = {
            name: torch.float32 if buffer.is_floating_point() else buffer.dtype
            for name, buffer in self._outline.named_buffers(remove_duplicate=False)
        }
        return {name: TensorType(shape, own.get(name, dtype)) for name, shape in self.file_shapes.items()}

    @property
    def layout(self) -> Layout:
        """How the tensors of a diffusers folder differ from the model's own."""
        return Layout([], self.shapes, self.shapes)

    def file_model(self) -> Any:
        """As `build`, but with the tensors of a diffusers folder. Other tools adapt this model."""
        return self.build()

    @property
    def file_shapes(self) -> Shapes:
        return self.layout.file_shapes

    def from_file(self, read: RangeReader) -> RangeReader:
        """A reader of `shapes`, from one of `file_shapes`."""
        return self.layout.from_file(read)

    def to_file(self, read: RangeReader) -> RangeReader:
        return self.layout.to_file(read)

    def exporters(self) -> Mapping[str, Exporter]:
        """The functions that write one of diffusers' own pipelines, by `export --format`."""
        return {}

    def pipeline_call(self, usage: "Usage") -> dict[str, object]:
        """The arguments with which diffusers' own pipeline samples as the run does. No file stores them."""
        sample = usage.sample
        call: dict[str, object] = {"num_inference_steps": sample.steps}
        if self.condition != "none":
            call["guidance_scale"] = sample.guidance
        if self.condition == "text" and sample.eta:
            call["eta"] = sample.eta
        return call

    def pipeline_setup(self, usage: "Usage") -> list[str]:
        """Any lines of Python that must change `pipeline` before that call."""
        return []

    def new_model(self, seed: int) -> nn.Module:
        with seeded_globals(random_stream(seed, "set-up")):
            return require_module(self.model())

    @cached_property
    def _outline(self) -> nn.Module:
        model = self.new_model(0).train()
        if frozen := frozen_names(model):
            raise UserError(f"{self.class_name} has the frozen parameter {frozen[0]}. Make it a buffer.")
        take_weights(model)
        return model

    # Calling it

    def conditioning(
        self,
        text_encoder: TextEncoderConfig | None = None,
        constants: Mapping[str, Tensor] | None = None,
        downscale: int = 8,
    ) -> Conditioning:
        """The arguments matter only to a network that reads text. `downscale` is the VAE's."""
        if self.condition == "text":
            raise UserError(f"{self.class_name}.condition should be 'label' or 'none'.")
        if self.condition == "none":
            return NoConditioning()
        return LabelConditioning(self.num_classes, has_null=self.condition_dropout > 0)

    def draw(self, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Random inputs, such as dropout seeds, that one sample needs when the whole model is trained."""
        return {}

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        """The blocks whose outputs an extra loss may ask for, in the order of their numbers."""
        return innermost_blocks(model)

    def hidden_state(self, model: nn.Module, block_output: Any) -> Tensor:
        """What an extra loss sees of a block's output."""
        return block_output if isinstance(block_output, Tensor) else block_output[0]
