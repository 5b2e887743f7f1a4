"""Pre-training: a DiT learns to turn noise into labelled samples."""

from collections.abc import Sequence

from moediff.checkpoint.reader import RangeReader
from moediff.errors import UserError
from moediff.families.base.family import Network
from moediff.models.dit import DiT, meta_model
from moediff.models.dit_config import DiTConfig
from moediff.models.dit_weights import InitialWeights
from moediff.moe.config import BaseMoEConfig
from moediff.recipes.denoising import DenoisingRecipe
from moediff.recipes.pretrain.config import PretrainConfig
from moediff.recipes.pretrain.warm_start import warm_start
from moediff.recipes.tasks.classes import ClassTask


class PretrainRecipe(DenoisingRecipe):
    config: PretrainConfig

    def __init__(self, config: PretrainConfig, notes: Sequence[str] = ()) -> None:
        task = ClassTask(Network("DiT", config.model.architecture()), config.data, config.vae)
        model = _with_class_count(config.model, task.source.num_classes)
        network = Network("DiT", model.architecture())
        task.serve(network)
        super().__init__(
            config.model_copy(update={"model": model}), network, task, model.class_dropout_prob, notes
        )
        self.kernel = model.kernel

    @classmethod
    def experts_of(cls, config: PretrainConfig) -> BaseMoEConfig | None:
        return config.model.moe

    def build_model(self) -> DiT:
        return meta_model(self.config.model)

    def initial_weights(self) -> RangeReader:
        config = self.config
        fresh = InitialWeights(self.build_model(), config.model, config.seed)
        if config.init_from is None:
            return fresh
        return warm_start(config, fresh, self.class_names)


def _with_class_count(model: DiTConfig, found: int) -> DiTConfig:
    if "num_classes" in model.model_fields_set and model.num_classes != found:
        raise UserError(
            f"model.num_classes is {model.num_classes}, but the data have {found} classes. "
            f"Set it to {found}, or leave it out."
        )
    return model.model_copy(update={"num_classes": found})
