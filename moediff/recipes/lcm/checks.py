"""Refusing teachers and settings from which no student could learn, though the loss would look healthy."""

from typing import Any

from moediff.errors import UserError
from moediff.families.base.stored import StoredModel


def check_teacher(teacher: StoredModel) -> None:
    if teacher.usage.sample.solver == "lcm":
        raise UserError(
            f"{teacher.origin} is a consistency model, and cannot teach another. "
            "Set base.path to the diffusion model that it was distilled from."
        )
    if "lcm" not in teacher.usage.objective.solvers:
        raise UserError(
            f"{teacher.origin} was trained for {teacher.usage.objective.kind}, but a teacher needs a ddpm or "
            "flow objective. Set base.path to such a model."
        )
    if (name := teacher.network.output_weight) and not teacher.tensor(name).any():
        raise UserError(
            f"The teacher {teacher.origin} is untrained: its {name} is all zeros, so its output "
            "ignores its input.\nSet base.path to a trained model."
        )


def check_settings(config: Any, teacher: StoredModel, has_null: bool) -> None:
    lcm, sample = config.lcm, config.sample
    if lcm.guidance != 1 and not has_null:
        raise UserError(
            f"lcm.guidance is {lcm.guidance:g}, but {teacher.origin} has no null condition to be guided "
            "against. Set it to 1."
        )
    if (sample.solver, sample.grid_steps) != ("lcm", lcm.grid_steps):
        raise UserError(
            f"The student is sampled by the lcm solver, on its grid of lcm.grid_steps ({lcm.grid_steps}). "
            "Remove sample.solver and sample.grid_steps."
        )
    for key, value in teacher.usage.objective:
        if key != "shift" and getattr(config.objective, key) != value:  # The shift only places a flow's grid.
            raise UserError(f"A student keeps its teacher's objective.{key}, which is {value}. Remove it.")
