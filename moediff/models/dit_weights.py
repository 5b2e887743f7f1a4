"""Initial weights as a function of the seed, the tensor's name and the expert's index.

A rank can therefore make any range of any tensor by itself, and every layout starts from the same model.
"""

from torch import Tensor, nn

from moediff.models.dit_config import DiTConfig
from moediff.models.embeddings import position_table
from moediff.moe.experts import FeedForward
from moediff.moe.initializers import Initializer
from moediff.moe.layer import MoELayer
from moediff.moe.user_modules import UserWeights
from moediff.moe.weights import LayerWeights

ZEROED = ("bias", "modulation.weight", "head.linear.weight")


class InitialWeights:
    """The initial state of `model`, which has all its experts and may lie on the meta device."""

    def __init__(self, model: nn.Module, config: DiTConfig, seed: int) -> None:
        self.config, self.seed = config, seed
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        modules = dict(model.named_modules())
        self.moe_layers = [
            LayerWeights(module, name, seed)
            for name, module in modules.items()
            if isinstance(module, MoELayer)
        ]
        self._in_layers = {name: layer for layer in self.moe_layers for name in layer.shapes}
        self._users = UserWeights(model, seed)
        self._fans = {
            f"{name}.{key}": module.shape.fans
            for name, module in modules.items()
            if isinstance(module, FeedForward)
            for key in module.state_dict()
        }

    def __call__(self, name: str, start: int, stop: int) -> Tensor:
        """Elements `start` to `stop` of the flattened tensor, on the CPU."""
        if name in self._in_layers:
            return self._in_layers[name](name, start, stop)
        if name in self._users:
            return self._users(name, start, stop)
        return self._whole(name)[start:stop]

    def _whole(self, name: str) -> Tensor:
        config, values = self.config, Initializer(self.seed, name, self.shapes[name])
        if name == "position_table":
            return position_table(config.input_size // config.patch_size, config.hidden_size).flatten()
        if name.endswith("norm.weight"):
            return values.constant(1)
        if name.endswith(ZEROED):
            return values.constant(0)
        if "label_embedding." in name or "timestep_embedding." in name:
            return values.normal(0.02)
        return values.xavier(self._fans.get(name))
