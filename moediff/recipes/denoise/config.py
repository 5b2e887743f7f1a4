"""The schema of `recipe: denoise`, and of users' subclasses of that recipe."""

from typing import Any, ClassVar, Literal

from moediff.data.config import DataConfig, TextEncoderConfig, VaeConfig
from moediff.diffusion.config import SampleConfig
from moediff.recipes.config import BuiltInConfig, Probability, TrainingMethods
from moediff.recipes.own.config import RecipeKeys


class DenoiseConfig(TrainingMethods, BuiltInConfig):
    """With `init_from`, keys that `model`, `vae`, `text_encoder`, `objective` and `sample` leave out are
    inherited from the stored model.
    """

    family: ClassVar[str | None] = None

    recipe: Literal["denoise"] = "denoise"
    """All weights of any family."""
    model: dict[str, Any] | None = None
    """`family` (`dit`, `pixart`, `unet` or a class's path) and the keys of that family.
    Default: those of `init_from`.
    """
    data: DataConfig
    prompt_dropout: Probability | None = None
    """How often a sample gets the empty caption or the null label.
    Default: a DiT's `model.class_dropout_prob`, else 0.1.
    """
    vae: VaeConfig | None = None
    text_encoder: TextEncoderConfig | None = None
    objective: Any = None  # Its schema is known once the family is.
    """`kind` and the keys of that objective. Default: that of `init_from`, else the family's."""
    sample: SampleConfig = SampleConfig()


class OwnDenoiseConfig(RecipeKeys, DenoiseConfig):
    """For a subclass of `moediff.DenoisingRecipe`."""
