"""A dense DDPM DiT as diffusers' own `DiTPipeline`, which loads without moediff."""

import logging
import re
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.data.encoders.vae import Vae, load_vae
from moediff.diffusion.config import DdpmConfig
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel, Usage
from moediff.kernels.backend import NORM_EPSILON
from moediff.models.dit import DiT
from moediff.models.dit_config import DiTConfig
from moediff.models.embeddings import timestep_features

logger = logging.getLogger(__name__)

NULL_LABEL = 1000  # `DiTPipeline` takes no other.
RIDGE = 1e-5  # Relative to the Gram matrix's diagonal. It keeps the fitted weights small enough for 16 bits.
NOTABLE_ERROR = 0.01

RENAMES = [
    (r"^patch_embedding", "pos_embed.proj"),
    (r"^head\.modulation", "proj_out_1"),
    (r"^head\.linear", "proj_out_2"),
    (r"^blocks", "transformer_blocks"),
    (r"\.modulation", ".norm1.linear"),
    (r"\.attention\.proj", ".attn1.to_out.0"),
    (r"\.mlp\.up", ".ff.net.0.proj"),
    (r"\.mlp\.down", ".ff.net.2"),
]


def write_dit_pipeline(stored: StoredModel, folder: Path) -> None:
    usage, config, objective = stored.usage, stored.network.settings, stored.usage.objective
    vae = load_vae(usage.vae)[0] if usage.vae else None
    if misfits := _misfits(config, usage, vae):
        raise UserError(
            f"diffusers' DiTPipeline cannot hold this model: {'; '.join(misfits)}.\nLeave out --format."
        )
    assert isinstance(objective, DdpmConfig)
    assert vae is not None
    model = stored.load()
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=config.num_heads,
        attention_head_dim=config.hidden_size // config.num_heads,
        in_channels=config.in_channels,
        out_channels=config.in_channels * (1 + config.learn_sigma),
        num_layers=config.depth,
        sample_size=config.input_size,
        patch_size=config.patch_size,
        num_embeds_ada_norm=NULL_LABEL,
        norm_eps=NORM_EPSILON,
    )
    embedding = _embedding_state(
        model, transformer.transformer_blocks[0].norm1.emb, objective.num_train_timesteps
    )
    # In diffusers' DiT, every block has its own copy of the embeddings.
    copies = {
        f"transformer_blocks.{index}.norm1.emb.{name}": values
        for index in range(config.depth)
        for name, values in embedding.items()
    }
    transformer.load_state_dict(_renamed_state(model) | copies)
    scheduler = diffusers.DDIMScheduler(**objective.scheduler_settings(), clip_sample=usage.sample.clip)
    names = {str(label): name for label, name in enumerate(stored.class_names or [])} or None
    pipeline = diffusers.DiTPipeline(transformer.eval(), vae.module_for_export(), scheduler, names)
    pipeline.register_to_config(id2label=names)
    pipeline.save_pretrained(folder)


def _misfits(config: DiTConfig, usage: Usage, vae: Vae | None) -> list[str]:
    problems = {
        "it has experts": config.moe is not None,
        "its objective is not ddpm": not isinstance(usage.objective, DdpmConfig),
        "it is a consistency model": usage.sample.solver == "lcm",
        "its timesteps are fractions": getattr(usage.objective, "time_input", "index") != "index",
        "it has no VAE": vae is None,
        "its VAE shifts the latents": vae is not None and vae.shift != 0,
        "its VAE has a latents_mean or a latents_std": vae is not None and vae.has_statistics,
        "it has classes of your own": bool(config.own_classes),
        "it has qk_norm": config.qk_norm,
        "its MLPs are not GELU at 4 times the hidden size": config.use_swiglu or config.mlp_ratio != 4,
        "its heads do not add up to the hidden size": config.head_dim
        not in (None, config.hidden_size / config.num_heads),
        "it has no null label": config.null_label is None,
        f"it has more than {NULL_LABEL} classes": config.num_classes > NULL_LABEL,
    }
    return [problem for problem, applies in problems.items() if applies]


def _renamed_state(model: DiT) -> dict[str, Tensor]:
    state = {}
    for name, values in model.state_dict().items():
        if name.startswith(("position_table", "timestep_embedding", "label_embedding")):
            continue
        for pattern, replacement in RENAMES:
            name = re.sub(pattern, replacement, name)
        if ".attention.qkv" in name:
            for letter, part in zip("qkv", values.chunk(3), strict=True):
                state[name.replace(".attention.qkv", f".attn1.to_{letter}")] = part
        else:
            state[name] = values
    return state


@torch.no_grad()
def _embedding_state(model: DiT, their_embedding: Any, timesteps: int) -> dict[str, Tensor]:
    """The embeddings' weights for diffusers' DiT.

    diffusers spaces its sinusoids' frequencies by 1/127 where DiT has 1/128, and has no setting for it. So
    both timestep layers are fitted to give our values from its sinusoids, as nearly as they can.
    """
    ours, t = model.timestep_embedding, torch.arange(timesteps)
    up, hidden = _fitted(ours.up, their_embedding.time_proj(t), ours.up(timestep_features(t)))
    down, embedding = _fitted(ours.down, F.silu(hidden), wanted := ours(t))
    error = (embedding - wanted).norm() / wanted.norm()
    logger.log(
        logging.WARNING if error > NOTABLE_ERROR else logging.INFO,
        "diffusers' timestep embedding, which has other frequencies, was fitted to within %.2g%%.",
        100 * error,
    )

    table = model.label_embedding.weight
    labels = torch.cat([table[:-1], table[-1:].expand(NULL_LABEL + 2 - len(table), -1)])
    state = {"class_embedder.embedding_table.weight": labels}
    for name, layer in ("linear_1", up), ("linear_2", down):
        state |= {
            f"timestep_embedder.{name}.weight": layer[:, :-1],
            f"timestep_embedder.{name}.bias": layer[:, -1],
        }
    return state


def _fitted(layer: torch.nn.Linear, inputs: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Ridge regression that starts from `layer`.

    Returns the weights, with the bias last, and their output.
    """
    x = F.pad(inputs, (0, 1), value=1).double()
    weights = torch.cat([layer.weight, layer.bias[:, None]], dim=1).double()
    gram = x.T @ x
    ridge = RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    weights += torch.linalg.solve(gram + ridge, x.T @ (wanted - x @ weights.T)).T
    return weights.float(), (x @ weights.T).float()
