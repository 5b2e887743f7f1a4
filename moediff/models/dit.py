"""The diffusion transformer (Peebles and Xie), with an MoE layer in some blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from diffusers.configuration_utils import ConfigMixin
from diffusers.models.modeling_utils import ModelMixin
from diffusers.utils import BaseOutput
from torch import Tensor, nn

from moediff.config.dotted import require_trust
from moediff.config.layout import check_sequence_parallel
from moediff.config.section import validate
from moediff.distributed.device import default_device
from moediff.distributed.sequence import SequenceGroup
from moediff.errors import UserError
from moediff.kernels.names import KernelName
from moediff.kernels.selection import select_backend, use_kernel
from moediff.kernels.weights import matmul_dtype
from moediff.models.diffusers_parts import BlockEmbedding
from moediff.models.dit_blocks import Block, Grid, Head
from moediff.models.dit_config import DiTConfig
from moediff.models.dit_weights import InitialWeights
from moediff.models.embeddings import TimestepEmbedding, rope_angles, stretched_positions
from moediff.models.token_route import TokenRoute
from moediff.moe.context import RoutingContext
from moediff.moe.initializers import materialize, parameter_device, seed_from_torch
from moediff.moe.layer import MoELayer


@dataclass
class DiTOutput(BaseOutput):
    sample: Tensor  # [B, C or 2C, H, W]; the first C channels are the prediction.
    losses: dict[str, Tensor]  # Auxiliary losses, weighted and summed over the layers; empty in eval mode.
    statistics: dict[str, Tensor]  # For `Router.observe`, by the router's module name.
    metrics: dict[str, Tensor]  # What the routers did, as `expert_load/<block>` and so on.


class DiT(ModelMixin, ConfigMixin):
    """Takes the keys of `DiTConfig`. A new model starts from torch's global seed."""

    _supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]  # noqa: RUF012
    takes_routing = True  # See `RoutingScope`.
    fixed_tables = ("position_table",)  # Parameters that are saved but never trained.
    ignore_for_config = ["kernel"]  # noqa: RUF012  # It depends on the machine, so it is not saved.

    def __init__(
        self,
        *,
        input_size: int,
        patch_size: int,
        in_channels: int,
        hidden_size: int,
        depth: int,
        num_heads: int,
        head_dim: int | None,
        mlp_ratio: float,
        qk_norm: bool | str,
        use_swiglu: bool,
        learn_sigma: bool,
        num_classes: int,
        class_dropout_prob: float,
        moe: Mapping[str, Any] | None,
        attention: str = "standard",
        attention_settings: Mapping[str, Any] = {},
        norm: str = "layer_norm",
        norm_settings: Mapping[str, Any] = {},
        diffusers: Mapping[str, Any] | None = None,
        rope: bool = False,
        rope_input_size: int | None = None,
        mlp: str = "standard",
        kernel: KernelName = "auto",
    ) -> None:
        arguments = {key: value for key, value in locals().items() if key in DiTConfig.model_fields}
        super().__init__()
        self.settings = config = validate(DiTConfig, arguments)
        self.register_to_config(**config.architecture())
        self.sequence: SequenceGroup | None = None
        device = parameter_device()

        with torch.device("meta"):
            self.position_table = nn.Parameter(
                torch.empty(1, config.tokens_per_sample, hidden_size), requires_grad=False
            )
            self.patch_embedding = nn.Conv2d(in_channels, hidden_size, patch_size, stride=patch_size)
            self.timestep_embedding = TimestepEmbedding(
                hidden_size, frequency_shift=int(bool(config.diffusers))
            )
            labels = num_classes + (config.null_label is not None)
            self.label_embedding = nn.Embedding(labels, hidden_size)
            # By the block's index. The first block and the head use the two embeddings above.
            self.block_embeddings: nn.ModuleDict | None = None
            if config.diffusers and config.diffusers.block_embeddings:
                self.block_embeddings = nn.ModuleDict(
                    {str(index): BlockEmbedding(hidden_size, labels) for index in range(1, depth)}
                )
            self.blocks = nn.ModuleList(Block(config, index) for index in range(depth))
            self.head = Head(config, out_channels=2 * in_channels if learn_sigma else in_channels)
        use_kernel(self, kernel)

        if device.type != "meta":
            materialize(self, InitialWeights(self, config, seed_from_torch()), device)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: Any, *, trust_code: bool = False, **options: Any
    ) -> Any:
        """As in diffusers. A model that names classes from outside moediff needs `trust_code=True`."""
        stored = cls.load_config(pretrained_model_name_or_path, **options)
        keys = {key: value for key, value in stored.items() if key in DiTConfig.model_fields}
        source = pretrained_model_name_or_path
        folders = [source] if Path(source).is_dir() else []
        require_trust(source, validate(DiTConfig, keys).own_classes, trust_code, *folders)
        return super().from_pretrained(pretrained_model_name_or_path, **options)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        y: Tensor,
        *,
        routing: RoutingContext | None = None,
        route: TokenRoute | None = None,
    ) -> DiTOutput:
        """Denoise `x` [B, C, H, W] at timesteps `t` [B] with labels `y` [B].

        H and W may be any multiples of the patch size.
        The label `num_classes` stands for no class. Labels are used as given: dropping them in
        training is the caller's job, since it knows which random numbers the run should see.
        So is choosing the tokens of TREAD's `route`.
        """
        grid = self._grid_of(x)
        stream_dtype = torch.promote_types(x.dtype, torch.float32)
        patches = self.patch_embedding(x.to(matmul_dtype(self.patch_embedding.weight)))
        positions = stretched_positions(self.position_table, *grid)
        stream = patches.flatten(2).mT.contiguous().to(stream_dtype) + positions
        context = replace(routing or RoutingContext(), sequence=self.sequence, defers_losses=True)
        stream = context.own_tokens(stream).contiguous()
        condition = self.timestep_embedding(t).to(stream_dtype) + self._embed_labels(y)
        is_null = y == self.settings.num_classes
        angles = self._angles_by_block(grid, x.device, context, route)

        losses: dict[str, Tensor] = {}
        metrics: dict[str, Tensor] = {}
        statistics, loss_terms = {}, []
        for index, block in enumerate(self.blocks):
            own = condition
            if index and self.block_embeddings:
                own = self.block_embeddings[str(index)](t, y, stream_dtype)
            if route and index == route.first_block:
                stream, before_route = route.enter(stream, context)
            output = block(stream, own, is_null, context, grid, angles[index])
            stream = output.tokens
            if route and index == route.last_block:
                stream = route.leave(stream, before_route, context)
            for name, loss in output.losses.items():
                losses[name] = losses.get(name, 0) + loss
            metrics |= {f"{name}/{index}": values for name, values in output.metrics.items()}
            if output.statistic is not None:
                statistics[f"blocks.{index}.mlp.router"] = output.statistic
            if output.loss_terms:
                loss_terms.append(output.loss_terms)
                layer = cast(MoELayer, block.mlp)
        if loss_terms:  # One collective for all layers, after they have all run.
            losses = layer.finish_losses(loss_terms, is_null, context) | losses
        sample = self.head(stream, condition, self.sequence, grid)
        return DiTOutput(sample.to(x.dtype), losses, statistics, metrics)

    def configure_sequence_parallel(self, group: SequenceGroup) -> None:
        """From now on, work on this rank's slice of the tokens. Inputs and outputs stay whole."""
        config = self.settings
        check_sequence_parallel(group.size, tokens=config.tokens_per_sample, heads=config.num_heads)
        for block in self.blocks:
            attention: Any = block.attention
            if not hasattr(attention, "configure_sequence_parallel"):
                raise UserError(
                    f"With parallel.sequence_parallel, {config.attention} would see only some tokens.\n"
                    "Give it a method configure_sequence_parallel(group) and attend with group.attention(), "
                    "or set parallel.sequence_parallel=1."
                )
            attention.configure_sequence_parallel(group)
        self.sequence = group

    def compile_blocks(self, enabled: bool = True) -> None:
        """Train through `torch.compile`, block by block."""
        for block in self.blocks:
            cast(Block, block).is_compiled = enabled

    def _grid_of(self, x: Tensor) -> tuple[int, int]:
        """The rows and columns of patches in `x`."""
        channels, patch = self.settings.in_channels, self.settings.patch_size
        if x.dim() != 4 or x.shape[1] != channels or any(side % patch or not side for side in x.shape[2:]):
            raise UserError(
                f"The model takes samples of shape {self.settings.sample_shape}, or with other sides that "
                f"are multiples of {patch}, not {tuple(x.shape[1:])}."
            )
        return x.shape[2] // patch, x.shape[3] // patch

    def _angles_by_block(
        self, grid: Grid, device: torch.device, context: RoutingContext, route: TokenRoute | None
    ) -> list[Tensor | None]:
        """RoPE's angles for the tokens that each block gets on this rank, by their places in the image."""
        config = self.settings
        if not config.rope:
            return [None] * config.depth
        trained_tokens = ((config.rope_input_size or config.input_size) / config.patch_size) ** 2
        whole = rope_angles(*grid, trained_tokens, config.head_width, device)
        angles: list[Tensor | None] = [context.own_tokens(whole)] * config.depth
        if route:
            kept = route.own_kept(whole, context)
            for index in range(route.first_block, route.last_block + 1):
                angles[index] = kept
        return angles

    def _embed_labels(self, y: Tensor) -> Tensor:
        try:
            return self.label_embedding(y)
        except IndexError:  # Only on a CPU. An explicit check would wait for the GPU at every step.
            null = self.settings.null_label
            no_class = (
                f"{null} means no class" if null else "with class_dropout_prob 0 there is no null label"
            )
            raise UserError(f"Labels run from 0 to {self.settings.num_classes - 1}; {no_class}.") from None


def meta_model(config: DiTConfig) -> DiT:
    """The model's shapes without its weights."""
    with torch.device("meta"):
        return DiT(**config.architecture(), kernel=config.kernel)


def build_model(preset: str, **overrides: Any) -> DiT:
    """A new model. `overrides` are keys of the `model` section; `moe={...}` changes single MoE keys.

    >>> build_model("promoe_s", depth=4, num_classes=10, moe={"num_experts": 4})
    """
    config = validate(DiTConfig, {"preset": preset, **overrides}).with_defaults()
    if config.kernel != "auto":
        # Fail now if the backend is missing. A model for a GPU is often built on the CPU first.
        device = torch.device("cpu") if config.kernel == "fused_cpu" else default_device()
        select_backend(config.kernel, device, torch.float32)
    return DiT(**config.architecture(), kernel=config.kernel)
