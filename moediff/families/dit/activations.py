"""An estimate of what a forward pass keeps for backward. It follows what each operation saves."""

from dataclasses import dataclass

from moediff.config.dotted import is_dotted
from moediff.families.dit.cost import block_kinds, expert_rows
from moediff.kernels.weights import MlpShape
from moediff.models.dit_blocks import Block
from moediff.models.dit_config import DiTConfig
from moediff.moe.layer import MoELayer

FP32 = 4
FUSES_THE_STREAM = ("triton", "fused_cpu")


@dataclass(frozen=True)
class Activations:
    """`model.kernel=auto` counts as `grouped_mm`, which needs more memory than the fused backends."""

    model: DiTConfig
    micro_batch: int
    value_bytes: int  # The size of a value in the matmuls.
    casts_weights: bool = False  # Autocast keeps a 16-bit copy of each fp32 linear layer.
    splits_experts: bool = False
    on_gpu: bool = True
    sequence: int = 1  # Ranks that share each sample's tokens, and in attention its heads.

    def saved_bytes(self, recompute: bool = False) -> int:
        """With `recompute`, each block keeps its input, and one block at a time keeps the rest."""
        model = self.model
        blocks = [(self._block(block), count) for block, count in block_kinds(model)]
        patch = model.in_channels * model.patch_size**2
        ends = self._tokens * (self._modulation() + self.value_bytes * (model.hidden_size + patch))
        if recompute:
            inputs = model.depth * self._tokens * FP32 * model.hidden_size
            return round(ends + inputs + max(size for size, _ in blocks))
        return round(ends + sum(size * count for size, count in blocks))

    @property
    def _tokens(self) -> int:
        return self.micro_batch * self.model.tokens_per_sample // self.sequence

    def _block(self, block: Block) -> float:
        """From here down, sizes are for one token unless they are multiplied by `_tokens`."""
        model = self.model
        size, width = model.hidden_size, model.num_heads * model.head_width
        # Attention keeps its input, the queries, keys and values, and its output.
        attention = self.value_bytes * (size + 4 * width) + FP32 * model.num_heads
        if model.qk_norm is True:
            # Both layer norms keep their outputs and moments, and a copy of the output in another order.
            attention += self.value_bytes * (3 * width + 4 * model.num_heads)
            if self.on_gpu and self.value_bytes != FP32:  # There, autocast widens the norms' inputs.
                attention += 2 * FP32 * width
        if model.rope or model.qk_norm == "rms":  # The queries and keys are kept before and after.
            attention += self.value_bytes * 2 * width
            if model.qk_norm == "rms" and model.kernel not in FUSES_THE_STREAM:
                attention += 2 * FP32 * width
        if self.sequence > 1:  # The output is kept before and after its exchange.
            attention += self.value_bytes * width
        # On a GPU, autocast widens the branch that an unfused gate multiplies.
        is_widened = self.on_gpu and model.kernel not in FUSES_THE_STREAM
        gating = size * (FP32 if is_widened else self.value_bytes)
        mlp = self._moe(block.mlp) if isinstance(block.mlp, MoELayer) else self._hidden(block.mlp.shape)
        per_token = 2 * (self._modulation() + gating) + attention + self.value_bytes * size + mlp
        per_sample = 7 * FP32 * size  # The conditioning vector and the six adaLN terms.
        casts = self.value_bytes * size * (6 * size + 4 * width) if self.casts_weights else 0
        return self._tokens * per_token + self.micro_batch * per_sample + casts

    def _modulation(self) -> int:
        """adaLN keeps the residual stream, and also its normalised copy unless the backend fuses the two."""
        is_fused = self.model.kernel in FUSES_THE_STREAM and not is_dotted(self.model.norm)
        return FP32 * self.model.hidden_size * (1 if is_fused else 2)

    def _hidden(self, shape: MlpShape) -> int:
        """Fused backends keep the pre-activation alone."""
        kept = 2 * shape.up_width if self.model.kernel == "reference" else shape.up_width
        return self.value_bytes * kept

    def _moe(self, layer: MoELayer) -> float:
        model, moe, row = self.model, layer.config, self.value_bytes * self.model.hidden_size
        routed, unconditional = (rows / model.tokens_per_sample for rows in expert_rows(model))
        hidden = self._hidden(layer.experts.shape)
        if model.kernel == "reference":  # It also keeps each row's input and output.
            experts = (routed + unconditional) * (hidden + 2 * row)
        elif self.splits_experts:  # It also keeps the rows that arrive from other ranks.
            experts = routed * (hidden + row)
        else:  # Static shapes leave room for a batch with no null label.
            experts = moe.experts_per_token * hidden

        router = FP32 * layer.router.saved_values()
        if self.value_bytes != FP32:  # The router keeps its own fp32 copy of the tokens.
            router += FP32 * model.hidden_size
        return experts + router + (self._hidden(layer.shared.shape) if layer.shared else 0)
