"""A dense DDPM DiT as diffusers' own `DiTPipeline`, which loads without moediff."""

import logging
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor

from moediff.data.encoders.vae import Vae, load_vae
from moediff.diffusion.config import DdpmConfig
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel
from moediff.families.dit.diffusers_names import EMBEDDINGS, NULL_LABEL, diffusers_names
from moediff.kernels.backend import NORM_EPSILON
from moediff.models.dit import DiT
from moediff.models.embeddings import position_table, timestep_features

logger = logging.getLogger(__name__)

RIDGE = 1e-5  # Relative to the Gram matrix's diagonal. It keeps the fitted weights small enough for 16 bits.
NOTABLE_ERROR = 0.01


def write_dit_pipeline(stored: StoredModel, folder: Path) -> None:
    usage, config, objective = stored.usage, stored.network.settings, stored.usage.objective
    vae = load_vae(usage.vae)[0] if usage.vae else None
    if misfits := _misfits(stored, vae):
        raise UserError(
            f"diffusers' DiTPipeline cannot hold this model: {'; '.join(misfits)}.\nLeave out --format."
        )
    assert isinstance(objective, DdpmConfig)
    assert vae is not None
    model = stored.load()
    variant = config.diffusers.model_dump(exclude={"block_embeddings"}) if config.diffusers else {}
    transformer = diffusers.DiTTransformer2DModel(
        num_attention_heads=config.num_heads,
        attention_head_dim=config.hidden_size // config.num_heads,
        in_channels=config.in_channels,
        out_channels=config.in_channels * (1 + config.learn_sigma),
        num_layers=config.depth,
        sample_size=config.input_size,
        patch_size=config.patch_size,
        num_embeds_ada_norm=NULL_LABEL,
        **{"norm_eps": NORM_EPSILON} | variant,
    )
    state, first = _renamed_state(model), EMBEDDINGS.format(0)
    if not config.diffusers:
        their_embedding = transformer.transformer_blocks[0].norm1.emb
        fitted = _fitted_timestep_layers(model, their_embedding, objective.num_train_timesteps)
        state |= {first + name: values for name, values in fitted.items()}
    copies = {
        name.replace(first, EMBEDDINGS.format(index)): values
        for index in range(config.depth)
        for name, values in state.items()
        if name.startswith(first)
    }
    transformer.load_state_dict(copies | state)
    torch.nn.Module.to(transformer, stored.save_dtype)  # diffusers' own `to` would warn of any cast.
    scheduler = diffusers.DDIMScheduler(**objective.scheduler_settings(), clip_sample=usage.sample.clip)
    names = {str(label): name for label, name in enumerate(stored.class_names or [])} or None
    pipeline = diffusers.DiTPipeline(transformer.eval(), vae.module_for_export(), scheduler, names)
    pipeline.register_to_config(id2label=names)
    pipeline.save_pretrained(folder)


def _misfits(stored: StoredModel, vae: Vae | None) -> list[str]:
    config, usage = stored.network.settings, stored.usage
    # diffusers stores no positions, and computes these. The margin allows for weights saved in 16 bits.
    shift = stored.tensor("position_table") - position_table(config.grid[0], config.hidden_size)
    problems = {
        "it has experts": config.moe is not None,
        "its objective is not ddpm": not isinstance(usage.objective, DdpmConfig),
        "it is a consistency model": usage.sample.solver == "lcm",
        "its timesteps are fractions": getattr(usage.objective, "time_input", "index") != "index",
        "it has no VAE": vae is None,
        "its VAE shifts the latents": vae is not None and vae.shift != 0,
        "its VAE has a latents_mean or a latents_std": vae is not None and vae.has_statistics,
        "it has classes of your own": bool(config.own_classes),
        "its positions were stretched from another input_size": shift.abs().max() > 0.01,
        "it has qk_norm": config.qk_norm,
        "it has RoPE": config.rope,
        "it has RMSNorm": config.norm == "rms_norm",
        "its MLPs are not GELU at 4 times the hidden size": config.use_swiglu
        or config.mlp != "standard"
        or config.mlp_ratio != 4,
        "its heads do not add up to the hidden size": config.head_dim
        not in (None, config.hidden_size / config.num_heads),
        "it has no null label": config.null_label is None,
        f"it has more than {NULL_LABEL} classes": config.num_classes > NULL_LABEL,
    }
    return [problem for problem, applies in problems.items() if applies]


def _renamed_state(model: DiT) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for name, values in model.state_dict().items():
        if name.endswith("label_embedding.weight"):
            values = torch.cat([values[:-1], values[-1:].expand(NULL_LABEL + 2 - len(values), -1)])
        if keys := diffusers_names(name):
            state |= dict(zip(keys, values.chunk(len(keys)), strict=True))
    return state


@torch.no_grad()
def _fitted_timestep_layers(model: DiT, their_embedding: Any, timesteps: int) -> dict[str, Tensor]:
    """The timestep embedding's weights for diffusers' DiT.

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

    state: dict[str, Tensor] = {}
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
