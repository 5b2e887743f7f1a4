"""The YAML of the ProMoE repository, with the defaults that its code builds in."""

import math
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, create_model

from moediff.config.schema import TrainConfig
from moediff.config.section import Fraction, Section, flatten, validate
from moediff.convert.upstream.arguments import ARGUMENTS
from moediff.convert.upstream.translation import (
    Translation,
    given,
    merged,
    published_settings,
    without_ignored,
)
from moediff.errors import UserError, either
from moediff.models.presets import PRESETS

LATENT_FOLDER = "sd-vae-ft-mse_Latents_256img_npz"
PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
EIGHT_EXPERTS = {"num_experts": 8, "capacity": 1, "n_shared_experts": 0, "interleave": True}
FLOW_KEYS = {"num_train_timesteps", "shift", "logit_mean", "logit_std", "sigmoid_scale", "mode_scale"}
IGNORED_KEYS = (
    "prefetch_factor",
    "preprocess_batch_size",
    "sample_gpu_ids",
    "save_img_num",
    "save_inception_features",
    "train_img_num",
    "vae_type",
    "val_every_step",
    "val_log_interval",
    "val_loss_batch_size",
    "val_param_dtype",
)


class _Model(NamedTuple):
    family: str
    key: str  # The key of the section that holds the model's arguments.
    size: str

    def built_in_arguments(self) -> dict[str, Any]:
        shape = PRESETS[f"dit_{self.size.lower()}"]
        if self.family == "diffmoe":
            return {**shape, "MoE_config": EIGHT_EXPERTS | {"CapacityPred_loss_weight": 1}}
        return {**shape, "MoE_config": EIGHT_EXPERTS} if self.family in ("tcdit", "ecdit") else shape


MODELS = {
    **{f"DiT_{size}": _Model("dit", f"DiT_{size}_config", size) for size in ("B", "L", "XL")},
    "TCDiT_L_E8": _Model("tcdit", "TCDiT_L_E8_config", "L"),
    "ECDiT_L_E8": _Model("ecdit", "ECDiT_L_E8_config", "L"),
    **{
        f"DiffMoE_{size}_E8": _Model("diffmoe", f"DiffMoE_DiT_{size}_E8_config", size)
        for size in ("B", "L", "XL")
    },
    **{
        f"ProMoE_TC_{size}": _Model("promoe_tc", f"DiT_{size}_config", size) for size in ("S", "B", "L", "XL")
    },
    "ProMoE_EC_L": _Model("promoe_ec", "DiT_L_config", "L"),
}
MODEL_KEYS = sorted({"DiT_M_config", *(model.key for model in MODELS.values())})


class _File(Section):
    model_name: str
    gpu_ids: list[NonNegativeInt] | None = None
    output_dir: str = "outputs"
    global_seed: NonNegativeInt = 0
    log_interval: PositiveInt = 10
    save_ckpt_interval: PositiveInt = 1000
    num_steps: PositiveInt = 10_000_000
    resume_checkpoint: bool = False
    resume_checkpoint_step: PositiveInt | None = None

    data_path: str | None = None
    image_size: PositiveInt | None = None
    num_classes: PositiveInt | None = None
    use_pre_latents: bool = False
    img_num_workers: NonNegativeInt = 8
    sd_vae_ft_mse_vae_path: str | None = None

    total_train_batch_size: PositiveInt = 256
    lr: NonNegativeFloat = 1e-4
    weight_decay: NonNegativeFloat = 0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    max_grad_norm: NonNegativeFloat = 0.5
    grad_mix: PositiveInt = 1
    use_gradient_checkpointing: bool = False
    param_dtype: (
        Literal["bfloat16", "float16", "float32", "torch.bfloat16", "torch.float16", "torch.float32"] | None
    ) = None

    num_train_timesteps: PositiveInt = 1000
    shift: PositiveFloat = 1
    weighting_scheme: str | None = "logit_normal"
    logit_mean: float = 0
    logit_std: PositiveFloat = 1
    sigmoid_scale: PositiveFloat = 1
    mode_scale: float = 1.29

    step_list_for_sample: list[PositiveInt] | None = None
    sample_every_step: PositiveInt | None = None
    guide_scale_list: list[float] | None = None
    guide_scale: float | None = None
    num_fid_samples: PositiveInt | None = None
    sample_batch_size: PositiveInt | None = None
    sample_steps: PositiveInt | None = None
    sample_shift: PositiveFloat | None = None


def is_promoe_yaml(values: dict[str, Any]) -> bool:
    return "model" not in values and any(key in values for key in ("model_name", "gpu_ids", *MODEL_KEYS))


def translate_promoe_yaml(values: dict[str, Any], stem: str) -> Translation:
    """`stem` is the file's name, which names the run's folder."""
    name = values.get("model_name")
    if not isinstance(name, str) or name not in MODELS:
        raise UserError(f"model_name should be {either(MODELS)}, but is {name or 'missing'}.")
    model = MODELS[name]
    arguments = ARGUMENTS[model.family]
    other_models = (key for key in MODEL_KEYS if key != model.key)
    values, notes = without_ignored(
        values, [*IGNORED_KEYS, *other_models, *(f"{model.key}.{key}" for key in arguments.ignored)]
    )
    fields: dict[str, Any] = {model.key: (arguments, ...)}
    file = validate(
        create_model("File", __base__=_File, **fields),
        merged({model.key: model.built_in_arguments()}, values),
    )

    section = getattr(file, model.key).model_section(file.image_size, file.num_classes)
    if model.family == "diffmoe" and f"{model.key}.CapacityPred_loss_weight" not in flatten(values):
        notes.append(
            f"The capacity loss has weight {section['moe']['predictor_weight']:g}, as MoE_config says. "
            "ProMoE's code applies 0.01 instead; model.moe.predictor_weight=0.01 does the same."
        )
    settings = {
        "output_dir": str(Path(file.output_dir, name, stem)),
        "seed": file.global_seed,
        "model": section,
        "data": {**_data_source(file), "flip": True, "workers": file.img_num_workers},
        "vae": given(path=file.sd_vae_ft_mse_vae_path),
        "train": _train(file, notes),
        "optimizer": file.model_dump(mode="json", include={"lr", "weight_decay", "betas", "max_grad_norm"}),
        "objective": _objective(file, notes),
        "checkpoint": _checkpoint(file, notes),
        "log": {"every": file.log_interval},
        "sample": _sample(file, notes),
    }
    return Translation(merged(published_settings(), settings), notes)


def _data_source(file: _File) -> dict[str, Any]:
    if not file.use_pre_latents:
        return given(kind="folder", path=file.data_path)
    # Upstream replaces every `train`, which breaks a path such as /data/training/train.
    return given(kind="npz", path=file.data_path and LATENT_FOLDER.join(file.data_path.rsplit("train", 1)))


def _train(file: _File, notes: list[str]) -> dict[str, Any]:
    batch = file.total_train_batch_size
    train = given(
        steps=file.num_steps,
        global_batch_size=batch,
        precision=file.param_dtype and PRECISIONS[file.param_dtype.removeprefix("torch.")],
        activation_checkpointing=file.use_gradient_checkpointing,
    )
    if file.gpu_ids:
        group, usual = batch // len(file.gpu_ids), TrainConfig(steps=1, global_batch_size=batch).routing_group
        if batch % len(file.gpu_ids):
            group = usual
        elif group != usual:  # Otherwise it stays `auto`, and so follows an override of the batch.
            train["routing_group_size"] = group
        notes.append(
            "gpu_ids picks no devices here; the launcher does. "
            f"With it, a batch of {batch} has routing groups of {group} samples on any number of ranks."
        )
    if file.grad_mix != 1:
        notes.append(
            f"grad_mix has no effect: as in ProMoE's code, a step takes {batch} samples. "
            f"To accumulate, set train.global_batch_size={batch * file.grad_mix}."
        )
    return train


def _objective(file: _File, notes: list[str]) -> dict[str, Any]:
    """Defaults are left out, so that an override can choose another objective."""
    objective = {"kind": "flow", **file.model_dump(include=FLOW_KEYS, exclude_defaults=True)}
    scheme = file.weighting_scheme
    if scheme not in ("logit_normal", "mode", "uniform"):
        notes.append(f"weighting_scheme {scheme} samples timesteps uniformly, as in ProMoE's code.")
    if scheme != "logit_normal":
        objective["timestep_sampler"] = "mode" if scheme == "mode" else "uniform"
    return objective


def _checkpoint(file: _File, notes: list[str]) -> dict[str, Any]:
    # Upstream deletes no checkpoint, so keep at least those that the file wants to sample from.
    keep_every = math.gcd(*file.step_list_for_sample or []) or file.sample_every_step
    others = f" and those at multiples of {keep_every:,} steps" if keep_every else ""
    notes.append(f"Only the newest checkpoints{others} are kept; see checkpoint.keep and keep_every.")
    if "resume_checkpoint" in file.model_fields_set and not file.resume_checkpoint:
        notes.append(
            "resume_checkpoint has no effect: a run always resumes. A new one needs a new output_dir."
        )
    return given(
        every=file.save_ckpt_interval,
        keep_every=keep_every,
        resume_step=file.resume_checkpoint_step if file.resume_checkpoint else None,
    )


def _sample(file: _File, notes: list[str]) -> dict[str, Any]:
    scales = file.guide_scale_list or []
    if len(scales) > 1:
        notes.append(f"sample.guidance is {max(scales):g}, the largest of guide_scale_list.")
    if file.shift != 1 and file.sample_shift is not None:
        notes.append(
            "sample_shift replaces shift when sampling. ProMoE's code multiplies the two; "
            f"sample.shift={file.shift * file.sample_shift:g} does the same."
        )
    return given(
        steps=file.sample_steps,
        guidance=max(scales) if scales else file.guide_scale,
        shift=None if file.sample_shift == file.shift else file.sample_shift,
        num=file.num_fid_samples,
        batch_size=file.sample_batch_size,
    )
