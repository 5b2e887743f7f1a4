"""MLPs, alone and stacked. They hold weights; a backend does the arithmetic."""

import torch
from torch import Tensor, nn

from moediff.kernels.plan import Choice
from moediff.kernels.selection import KernelModule
from moediff.kernels.weights import Adapters, MlpShape, Weights, activation, matmul_dtype


class FeedForward(KernelModule):
    """The MLP of a dense block, and the shared expert."""

    def __init__(self, shape: MlpShape) -> None:
        super().__init__()
        self.shape = shape
        self.up = nn.Linear(shape.hidden_size, shape.up_width, bias=shape.has_bias)
        self.down = nn.Linear(shape.width, shape.hidden_size, bias=shape.has_bias)
        self.fused_weights = {"up.weight": shape.up_width // shape.width}

    def forward(self, tokens: Tensor) -> Tensor:
        if type(self.up) is not nn.Linear or type(self.down) is not nn.Linear:
            # A fused op reads the weights, and would bypass a wrapper such as peft's.
            hidden = self.up(tokens.to(matmul_dtype(self.up.weight)))
            return self.down(activation(hidden, self.shape.swiglu))
        weights = Weights(self.up.weight, self.up.bias, self.down.weight, self.down.bias)
        x = tokens.flatten(0, -2).to(matmul_dtype(weights.up))
        return self.backend(x).mlp(x, weights).view(tokens.shape)


class Experts(KernelModule):
    """MLPs stacked along the first axis of each parameter, so an idle expert gets a zero gradient."""

    _disable_adapters = False  # Named as in peft's layers.

    def __init__(self, count: int, shape: MlpShape) -> None:
        super().__init__()
        self.count, self.shape = count, shape
        self.up_weight = nn.Parameter(torch.empty(count, shape.up_width, shape.hidden_size))
        self.up_bias = nn.Parameter(torch.empty(count, shape.up_width)) if shape.has_bias else None
        self.down_weight = nn.Parameter(torch.empty(count, shape.hidden_size, shape.width))
        self.down_bias = nn.Parameter(torch.empty(count, shape.hidden_size)) if shape.has_bias else None
        self.fused_weights = {"up_weight": shape.up_width // shape.width}
        # LoRA modules by the name of the weight that they adapt. Their parameters are stacked too.
        self.adapters = nn.ModuleDict()

    @property
    def weights(self) -> Weights:
        return Weights(self.up_weight, self.up_bias, self.down_weight, self.down_bias)

    def forward(
        self, x: Tensor, choice: Choice | None, base: Tensor | None = None, sparse: bool = False
    ) -> Tensor:
        """See `Backend.experts`. `x` [N, D] arrives in the matmuls' dtype.

        Without a `choice`, all of `x` goes through the only expert of the stack.
        """
        backend = self.backend(x)
        if self._disable_adapters or not self.adapters:
            if choice is None:
                return backend.mlp(x, self.weights)
            return backend.experts(x, backend.plan(choice), self.weights, base, sparse)
        if choice is None:
            expert = x.new_zeros(len(x), 1, dtype=torch.long)
            choice = Choice(expert, torch.ones_like(expert, dtype=torch.float32), 1, len(x))
        adapters = {
            name.removesuffix("_weight"): adapter(getattr(self, name))
            for name, adapter in self.adapters.items()
        }
        return backend.experts(x, backend.plan(choice), self.weights, base, sparse, Adapters(**adapters))

    def keep_only(self, first: int, count: int) -> None:
        """Drop all experts but `count` consecutive ones."""
        self.count = count
        for name, stack in list(self.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            kept = nn.Parameter(stack.detach()[first : first + count].clone(), stack.requires_grad)
            setattr(self.get_submodule(owner), attribute, kept)

    def extra_repr(self) -> str:
        return f"{self.count} × {self.shape}"
