"""The family of Nucleus-Image (arXiv 2604.12163)."""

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
from moediff.families.nucleus.conditioning import MAX_TOKENS, NucleusConditioning
from moediff.families.nucleus.layer import NucleusLayer
from moediff.moe.layer import MoELayer

CLASS_NAME = "NucleusMoEImageTransformer2DModel"
LATENT_SIDE = 128  # The pipeline's default. The network records no size.
GUIDED_PATCH = 2


class NucleusFamily(FusedExpertsFamily):
    title = "Nucleus-Image"
    classes = {CLASS_NAME: "diffusers"}  # noqa: RUF012
    conditioning_class = NucleusConditioning
    patch_embedding = "img_in"
    output_weight = "proj_out.weight"
    default_caption_tokens = MAX_TOKENS

    @classmethod
    def default_sections(cls, objective: str) -> Mapping[str, Mapping[str, Any]]:
        return {"sample": {"guidance": 4.0, "rescaled_patch": GUIDED_PATCH, "batch_size": 4}}

    @property
    def sample_shape(self) -> Shape:
        return self.architecture["in_channels"] // self.patch_size**2, LATENT_SIDE, LATENT_SIDE

    def model(self) -> nn.Module:
        model: Any = super().model()
        for block in model.transformer_blocks:
            # Text gives no queries, so this norm is never used. Weight decay must not change it either.
            block.attn.norm_added_q.requires_grad_(False).fixed_tables = ("weight",)
        return model

    def fused_layer(self, module: nn.Module) -> MoELayer | None:
        return NucleusLayer.replacing(module) if type(module).__name__ == "NucleusMoELayer" else None

    def pieces_of(self, name: str, layer: MoELayer) -> Iterator[Piece]:
        count, size, width = layer.experts.count, layer.experts.shape.hidden_size, layer.experts.shape.width
        yield Piece(Place(f"{name}.router.weight"), Place(f"{name}.gate.weight"), count)
        for own, file, rows in ("up_weight", "gate_up_proj", 2 * width), ("down_weight", "down_proj", size):
            for expert in range(count):
                places = Place(f"{name}.experts.{own}", expert), Place(f"{name}.experts.{file}", expert)
                yield Piece(*places, rows, is_transposed=True)
        # diffusers' SwiGLU has the values first, and ours the gates.
        own, file = f"{name}.shared.up.weight", f"{name}.shared_expert.net.0.proj.weight"
        yield Piece(Place(own), Place(file, first_row=width), width)
        yield Piece(Place(own, first_row=width), Place(file), width)
        yield Piece(Place(f"{name}.shared.down.weight"), Place(f"{name}.shared_expert.net.2.weight"), size)

    def exporters(self) -> Mapping[str, Exporter]:
        return {"pipeline": _write_pipeline}

    def pipeline_call(self, usage: Usage) -> dict[str, object]:
        call: dict[str, Any] = super().pipeline_call(usage) | flow_call(usage, own_spacing="even")
        if length := call.get("max_sequence_length"):
            call["max_sequence_length"] = length + -length % 8  # The pipeline takes only multiples of 8.
        return call


def _write_pipeline(stored: StoredModel, folder: Path) -> None:
    def misfits(vae: Vae) -> dict[str, bool]:
        return {
            "its VAE is not Qwen-Image's": not vae.has_frames,
            "its latents are scaled": vae.scaling != 1 or not vae.has_statistics,
            f"sample.rescaled_patch is not {GUIDED_PATCH}": stored.usage.sample.rescaled_patch
            != GUIDED_PATCH,
        }

    write_flow_pipeline(stored, folder, "NucleusMoEImagePipeline", misfits)
