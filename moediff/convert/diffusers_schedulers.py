"""A diffusers scheduler's config as our `objective` and `sample` sections."""

import logging
from typing import Any

from moediff.errors import UserError, either
from moediff.families.base.family import Family

logger = logging.getLogger(__name__)

BETA_SCHEDULES = ("linear", "scaled_linear", "squaredcos_cap_v2")
EULER = "FlowMatchEulerDiscreteScheduler"
# These options change the noise levels of a flow scheduler.
OTHER_LEVELS = (
    "use_dynamic_shifting",
    "shift_terminal",
    "invert_sigmas",
    "use_karras_sigmas",
    "use_exponential_sigmas",
    "use_beta_sigmas",
    "stochastic_sampling",
)
_LINEAR = {"_class_name": "DDIMScheduler", "beta_schedule": "linear", "clip_sample": False}
# The schedulers of the published models, by diffusers' class of the network.
PUBLISHED_SCHEDULERS: dict[str, dict[str, Any]] = {
    "DiTTransformer2DModel": _LINEAR,
    "HiDreamImageTransformer2DModel": {"_class_name": EULER, "shift": 3.0},
    "NucleusMoEImageTransformer2DModel": {"_class_name": EULER},
    "PixArtTransformer2DModel": _LINEAR,
    "UNet2DConditionModel": _LINEAR
    | {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012},
    "UNet2DModel": {"_class_name": "DDPMScheduler", "beta_schedule": "linear"},
}


def objective_section(scheduler: dict[str, Any], origin: str, network: Family) -> dict[str, Any]:
    if _is_flow(network):
        return {"kind": "flow", "shift": scheduler.get("flow_shift", scheduler.get("shift", 1.0))}
    # The first releases of diffusers had a flag in place of `prediction_type`.
    default = "epsilon" if scheduler.get("predict_epsilon", True) else "sample"
    prediction = {"epsilon": "noise", "v_prediction": "velocity"}.get(
        scheduler.get("prediction_type", default)
    )
    is_plain = not (scheduler.get("trained_betas") or scheduler.get("rescale_betas_zero_snr"))
    if not (prediction and is_plain and scheduler.get("beta_schedule") in BETA_SCHEDULES):
        raise UserError(
            f"The scheduler of {origin} is not supported. It needs {either(BETA_SCHEDULES)} betas that are "
            "not rescaled, and a model that predicts epsilon or v."
        )
    keys = ("num_train_timesteps", "beta_start", "beta_end", "beta_schedule")  # Our defaults are diffusers'.
    return {
        "kind": "ddpm",
        "prediction": prediction,
        **{key: scheduler[key] for key in keys if key in scheduler},
    }


def sample_section(scheduler: dict[str, Any], network: Family) -> dict[str, Any]:
    """The steps and the guidance that diffusers' own pipelines default to."""
    if _is_flow(network):
        name = scheduler.get("_class_name")
        if lacking := [*[f"the solver of {name}"] * (name != EULER), *filter(scheduler.get, OTHER_LEVELS)]:
            _warn_of_lacking(lacking)
        return dict(network.default_sections("flow")["sample"])
    if scheduler.get("_class_name") == "LCMScheduler":
        return {"solver": "lcm", "steps": 4, "grid_steps": scheduler["original_inference_steps"]}
    if network.class_name == "PixArtTransformer2DModel":
        return {"solver": "ddim", "spacing": "trailing", "steps": 20, "guidance": 4.5}
    if network.condition == "text":
        return {"solver": "ddim", "spacing": "leading", "guidance": 7.5}
    settings, lacking = _solver_settings(scheduler)
    if network.condition == "label":
        settings |= {"steps": min(settings["steps"], 50), "guidance": 4.0}
        if settings["clip"] and scheduler.get("_class_name") == "DDIMScheduler":
            lacking.append("DiTPipeline's clipping, which keeps the unclipped noise")
        if settings["solver"] == "ddpm" and network.settings.learn_sigma:
            lacking.append("a fixed variance for a model that has learned one")
    if lacking:
        _warn_of_lacking(lacking)
    return settings


def _is_flow(network: Family) -> bool:
    return network.condition == "text" and network.default_objective == "flow"


def _warn_of_lacking(features: list[str]) -> None:
    logger.warning("Samples will differ from diffusers', as moediff lacks %s.", " and ".join(features))


def _solver_settings(scheduler: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The nearest of our solvers, and what it lacks of the scheduler."""
    name, total = scheduler.get("_class_name"), scheduler.get("num_train_timesteps", 1000)
    is_ours_too = name in ("DDPMScheduler", "DDIMScheduler")
    spacing = scheduler.get("timestep_spacing", "leading")
    settings = {
        "solver": "ddim",
        "steps": min(1000 if name == "DDPMScheduler" else 50, total),
        "spacing": "even" if spacing == "linspace" else spacing,
        "clip": scheduler.get("clip_sample", is_ours_too),
    }
    if name == "DDPMScheduler":  # With the posterior's own variance, an ancestral step is DDIM's at η = 1.
        is_small = scheduler.get("variance_type", "fixed_small").startswith("fixed_small")
        settings |= {"eta": 1.0} if is_small else {"solver": "ddpm"}
    differences = {
        f"the solver of {name}": not is_ours_too,
        "thresholding": scheduler.get("thresholding"),
        "steps_offset": scheduler.get("steps_offset"),
        "clip_sample_range": scheduler.get("clip_sample_range", 1) != 1,
        "set_alpha_to_one=False": not scheduler.get("set_alpha_to_one", True),
        "variance_type=learned": scheduler.get("variance_type") == "learned",
    }
    return settings, [feature for feature, applies in differences.items() if applies]
