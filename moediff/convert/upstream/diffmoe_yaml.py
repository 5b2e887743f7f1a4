"""The YAML of the DiffMoE repository."""

from pathlib import Path
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, create_model

from moediff.config.loading import resolve
from moediff.config.section import Fraction, Section, flatten, validate
from moediff.config.yaml_reading import reads_as_first_release
from moediff.convert.upstream.arguments import ARGUMENTS
from moediff.convert.upstream.translation import (
    Translation,
    given,
    merged,
    published_settings,
    without_ignored,
)
from moediff.errors import UserError, either

FAMILIES = {
    "models.models_DiT.DiT": "dit",
    "models.models_TCDiT.DiT": "tcdit",
    "models.models_ECDiT.DiT": "ecdit",
    "models.models_DiffMoE.DiT": "diffmoe",
}
DATA_SETS = {"CachedFolder": "npz", "ImageFolder": "folder"}  # By the class that dataset_config names.
IGNORED_KEYS = (
    "basic.epochs",
    "basic.rf_ori",
    "basic.same_t_per_batch",
    "basic.timestep_end",
    "basic.timestep_start",
    "lr_sheduler.train_epoch",  # Their spelling.
    "lr_sheduler.warmup",
    "model.ckpt",
)


class _Basic(Section):
    model_config = Section.model_config | {"coerce_numbers_to_str": True}  # For an exp_name such as 12.

    exp_name: str | None = None
    results_dir: str = "exps"
    data_path: str | None = None
    dataset_config: Any = None
    vae_path: str | None = None
    global_seed: NonNegativeInt = 0
    log_every: PositiveInt | None = None
    ckpt_every: PositiveInt | None = None
    rf: bool = False
    accum_iter: PositiveInt = 1
    clip_grad_norm: NonNegativeFloat | None = None
    image_size: PositiveInt | None = None
    global_batch_size: PositiveInt = 256
    num_workers: NonNegativeInt = 0


class _Optim(Section):
    base_learning_rate: NonNegativeFloat = 1e-4
    weight_decay: NonNegativeFloat = 0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)


class _File(Section):
    basic: _Basic
    model: Any
    optim: _Optim = _Optim()
    lr_sheduler: Section | None = None


def is_diffmoe_yaml(values: dict[str, Any]) -> bool:
    return "basic" in values


def translate_diffmoe_yaml(values: dict[str, Any], stem: str) -> Translation:
    """The result lacks `train.steps`, since the file counts epochs."""
    values = resolve(_File, values)  # That repository reads it with OmegaConf too.
    target = values["model"].get("target") if isinstance(values.get("model"), dict) else None
    if not isinstance(target, str) or target not in FAMILIES:
        raise UserError(f"model.target should be {either(FAMILIES)}, but is {target or 'missing'}.")
    arguments = ARGUMENTS[FAMILIES[target]]
    values, notes = without_ignored(
        values, [*IGNORED_KEYS, *(f"model.params.{key}" for key in arguments.ignored)]
    )
    model = create_model("Model", __base__=Section, target=(str, ...), params=(arguments, ...))
    file = validate(create_model("File", __base__=_File, model=(model, ...)), values)

    basic, optim = file.basic, file.optim
    settings = {
        "output_dir": str(Path(basic.results_dir, basic.exp_name or stem)),
        "seed": basic.global_seed,
        "model": file.model.params.model_section(basic.image_size),
        "data": _data(basic, notes) | {"flip": True, "workers": basic.num_workers},
        "vae": given(path=basic.vae_path),
        "train": {"global_batch_size": basic.global_batch_size * basic.accum_iter},
        "optimizer": {
            "lr": optim.base_learning_rate,
            "weight_decay": optim.weight_decay,
            "betas": list(optim.betas),
            "max_grad_norm": basic.clip_grad_norm or 0,
        },
        "objective": {"kind": "diffmoe_flow" if basic.rf else "ddpm"},
        "checkpoint": given(every=basic.ckpt_every, keep_every=basic.ckpt_every),
        "log": given(every=basic.log_every),
    }
    return Translation(merged(published_settings(), settings), notes)


def _data(basic: _Basic, notes: list[str]) -> dict[str, Any]:
    """The `data` section. If there is a dataset_config, DiffMoE's trainer never reads data_path."""
    if not basic.dataset_config or reads_as_first_release():
        return given(kind="folder", path=basic.data_path)
    section = flatten(basic.dataset_config) if isinstance(basic.dataset_config, dict) else {}
    target, root = str(section.pop("target", None)), section.pop("params.root", None)
    kind = DATA_SETS.get(target.rpartition(".")[2])
    if kind is None or root is None:
        notes.append(
            f"basic.dataset_config is not followed, as it names no {either(DATA_SETS)} with a params.root. "
            "Check that data.kind and data.path name the same data."
        )
        return given(kind="folder", path=basic.data_path)
    notes.append("The data are those of basic.dataset_config, as in DiffMoE, and not basic.data_path.")
    if section:
        notes.append(f"These keys of basic.dataset_config have no effect here: {', '.join(section)}.")
    return {"kind": kind, "path": str(root)}
