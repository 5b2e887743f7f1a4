"""The model of a user's recipe as a family, so that its runs open like any other."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn

from moediff.checkpoint.reader import RangeReader, reader_of
from moediff.config.dotted import import_class
from moediff.data.shapes import Shape
from moediff.distributed.randomness import seed_globals
from moediff.errors import UserError
from moediff.families.base.family import Family
from moediff.families.base.stored import StoredModel
from moediff.kernels.names import KernelName
from moediff.models.modules import frozen_names, take_weights
from moediff.seeding import random_stream

SUFFIX = ".model"
# The keys of a run's config that decide what the recipe's `model()` returns.
CONFIG_KEYS = ("seed", "settings", "pipeline", "frozen_checksum")


class RecipeModel(Family):
    """Checkpoints leave frozen weights out, so the recipe builds those again under the run's seed.

    The model of a `DenoisingRecipe` also has `sample_shape`, `condition` and `num_classes` as arguments.
    """

    changeable_keys = None
    recipe: Any = None  # The instance that made the latest model, and may have kept parts of it.
    is_in_training = False  # If so, `recipe` is the one that trains, and is not made anew for each model.

    def __init__(self, class_name: str, architecture: Mapping[str, Any]) -> None:
        super().__init__(class_name, architecture)
        self.is_denoiser = "sample_shape" in architecture
        self.condition = architecture.get("condition", "none")

    @classmethod
    def of_config(cls, config: Mapping[str, Any], **inputs: Any) -> Self:
        return cls(config["recipe"] + SUFFIX, {key: config.get(key) for key in CONFIG_KEYS} | inputs)

    @property
    def recipe_path(self) -> str:
        return self.class_name.removesuffix(SUFFIX)

    @property
    def own_classes(self) -> list[str]:
        return [self.recipe_path]

    @property
    def sample_shape(self) -> Shape:
        if not self.is_denoiser:
            raise UserError(
                f"Only {self.recipe_path} knows how its model is called. For this, the recipe would have to "
                "be a subclass of moediff.DenoisingRecipe."
            )
        channels, height, width = self.architecture["sample_shape"]
        return channels, height, width

    @property
    def tokens_per_sample(self) -> int:
        if self._inner_settings:
            return self._inner_settings.tokens_per_sample
        return super().tokens_per_sample if self.is_denoiser else 0

    @property
    def kernel(self) -> KernelName:
        return self._inner_settings.kernel if self._inner_settings else "auto"

    @cached_property
    def _inner_settings(self) -> Any:
        """The settings of the model from `moediff.build_model` that the user's model contains, if any."""
        inner = (module for module in self._outline.modules() if getattr(module, "takes_routing", False))
        return next((module.settings for module in inner), None)

    def changes_since(self, stored: Mapping[str, Any]) -> list[str]:
        """A recipe's settings may change on resume, as long as its tensors keep their shapes."""
        return []

    def model(self) -> nn.Module:
        if not self.is_in_training:
            recipe_class = import_class("recipe", self.recipe_path)
            if not hasattr(recipe_class, "_moediff_create"):
                raise UserError(f"{self.recipe_path} is not a subclass of moediff's Recipe.")
            self.recipe = recipe_class._moediff_create(self.architecture)
        if self.is_denoiser:  # In training, the data were opened between its `__init__` and this.
            self.recipe.num_classes = self.num_classes
            seed_globals(random_stream(self.architecture["seed"], "model"))
        return self.recipe.model()

    def frozen_checksum(self) -> str | None:
        self._parts  # noqa: B018  # Making the model computes it.
        return self.architecture["frozen_checksum"]

    def new_model(self, seed: int) -> nn.Module:
        return super().new_model(self.architecture["seed"])

    def take_over(self, model: nn.Module) -> dict[str, Tensor]:
        """Make `model` the one that `build` copies, and return the weights that it came with."""
        _into_training_mode(model)
        frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
        weights, recorded = take_weights(model), self.architecture["frozen_checksum"]
        self.architecture["frozen_checksum"] = found = _checksum({name: weights[name] for name in frozen})
        if recorded not in (None, found):
            raise UserError(
                f"The model's frozen weights have the checksum {found}, but frozen_checksum is "
                f"{recorded}.\nLoad the right weights, or remove that key to start another run."
            )
        self._parts, self._frozen = (model, weights), set(frozen_names(model))
        self.shapes  # noqa: B018  # They must be read before the engine shards the model.
        return weights

    @cached_property
    def _parts(self) -> tuple[nn.Module, dict[str, Tensor]]:
        model = self.new_model(0)
        return model, self.take_over(model)

    @property
    def _outline(self) -> nn.Module:
        return self._parts[0]

    def initial_weights(self, seed: int) -> RangeReader:
        return reader_of(self._parts[1])

    def warm_start(self, stored: StoredModel, seed: int, class_names: Sequence[str] | None) -> RangeReader:
        if missing := sorted(self.shapes.keys() ^ stored.shapes.keys()):
            raise UserError(f"init_from {stored.origin} does not fit this model: only one has {missing[0]}.")
        if stored.network.architecture.get("frozen_checksum") != self.frozen_checksum():
            raise UserError(
                f"init_from {stored.origin} was trained beside other frozen weights than model() gives now.\n"
                "Load the same ones. If they are random, keep that run's seed."
            )
        return self.checkpoint_reader(super().warm_start(stored, seed, class_names))

    def checkpoint_reader(self, read: RangeReader) -> RangeReader:
        initial = self.initial_weights(0)

        def read_any(name: str, start: int, stop: int) -> Tensor:
            saved = self.saved_names[name]
            return (initial if saved in self._frozen else read)(saved, start, stop)

        return read_any

    def load(self, state: Mapping[str, Tensor]) -> Any:
        return super().load(state).to(torch.float32)


def _checksum(tensors: Mapping[str, Tensor]) -> str | None:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].float().contiguous().numpy(force=True).data, value)
    return f"{value:08x}" if tensors else None


def _into_training_mode(model: nn.Module) -> None:
    """`from_pretrained` returns a model in eval mode, so switch it to training.

    Frozen parts that are in eval mode stay so.
    """
    kept = list(_frozen_in_eval_mode(model))
    model.train()
    for module in kept:
        module.eval()


def _frozen_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """The modules that are in eval mode and wholly frozen.

    Only the outermost module in eval mode is considered, such as the base model within peft's wrappers.
    """
    if module.training:
        for child in module.children():
            yield from _frozen_in_eval_mode(child)
    elif {parameter.requires_grad for parameter in module.parameters()} == {False}:
        yield module
