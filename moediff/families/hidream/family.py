"""The family of HiDream-I1 (Cai et al.)."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from moediff.data.encoders.vae import Vae
from moediff.data.shapes import Shape
from moediff.families.base.family import Exporter
from moediff.families.base.flow_pipeline import flow_call, write_flow_pipeline
from moediff.families.base.fused_experts import FusedExpertsFamily
from moediff.families.base.layout import Piece, Place
from moediff.families.base.stored import StoredModel, Usage
from moediff.families.hidream.conditioning import TOKENS, HiDreamConditioning
from moediff.moe.config import TokenChoiceConfig
from moediff.moe.layer import MoELayer

CLASS_NAME = "HiDreamImageTransformer2DModel"


class HiDreamMoEConfig(TokenChoiceConfig):
    """diffusers computes a balance loss and discards it. Without one, samples are routed independently."""

    uses_routing_groups = False

    balance_weight: float = 0
    shared_expert: bool = True


class HiDreamFamily(FusedExpertsFamily):
    title = "HiDream-I1"
    classes = {CLASS_NAME: "moediff.families.hidream.model"}  # noqa: RUF012
    conditioning_class = HiDreamConditioning
    patch_embedding = "x_embedder.proj"
    output_weight = "final_layer.linear.weight"
    default_caption_tokens = TOKENS

    @classmethod
    def default_sections(cls, objective: str) -> Mapping[str, Mapping[str, Any]]:
        return {"sample": {"guidance": 5.0, "spacing": "linspace", "batch_size": 4}}

    @property
    def sample_shape(self) -> Shape:
        height, width = self.architecture["max_resolution"]
        return self.architecture["in_channels"], height, width

    def fused_layer(self, module: Any) -> MoELayer | None:
        if type(module).__name__ != "MOEFeedForwardSwiGLU":
            return None
        config = HiDreamMoEConfig(
            num_experts=len(module.experts),
            experts_per_token=module.num_activated_experts,
            shared_width=module.shared_experts.w1.out_features,
        )
        first = module.experts[0].w1
        return MoELayer(first.in_features, first.out_features, swiglu=True, config=config)

    def pieces_of(self, name: str, layer: MoELayer) -> Iterator[Piece]:
        def mlp(up: Place, down: Place, file: str, module: nn.Module | None) -> Iterator[Piece]:
            size, width, *_ = module.shape  # type: ignore[union-attr, misc]
            yield Piece(up, Place(f"{file}.w1.weight"), width)
            yield Piece(up._replace(first_row=width), Place(f"{file}.w3.weight"), width)
            yield Piece(down, Place(f"{file}.w2.weight"), size)

        yield Piece(Place(f"{name}.router.weight"), Place(f"{name}.gate.weight"), layer.experts.count)
        for expert in range(layer.experts.count):
            up, down = (Place(f"{name}.experts.{part}_weight", expert) for part in ("up", "down"))
            yield from mlp(up, down, f"{name}.experts.{expert}", layer.experts)
        up, down = (Place(f"{name}.shared.{part}.weight") for part in ("up", "down"))
        yield from mlp(up, down, f"{name}.shared_experts", layer.shared)

    def exporters(self) -> Mapping[str, Exporter]:
        return {"pipeline": _write_pipeline}

    def pipeline_call(self, usage: Usage) -> dict[str, object]:
        return super().pipeline_call(usage) | flow_call(usage, own_spacing="linspace")

    def pipeline_setup(self, usage: Usage) -> list[str]:
        """The pipeline rescales every size that it is asked for to the area of its default."""
        size = usage.sample.image_size
        side = f"{size} // pipeline.vae_scale_factor" if size else self.sample_shape[1]
        return [f"pipeline.default_sample_size = {side}"]


def _write_pipeline(stored: StoredModel, folder: Path) -> None:
    def misfits(vae: Vae) -> dict[str, bool]:
        return {
            "its VAE has latents_mean or latents_std": vae.has_statistics,
            "its VAE has no shift_factor": vae.module.config.get("shift_factor") is None,
            "its guidance is rescaled": stored.usage.sample.rescaled_patch is not None,
        }

    write_flow_pipeline(stored, folder, "HiDreamImagePipeline", misfits)
