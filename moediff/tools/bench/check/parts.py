"""The parts of the check. This module imports no torch, so that `--help` is quick."""

from typing import NamedTuple


class Part(NamedTuple):
    function: str  # As `module.name` in this package. It takes a `Context`.
    title: str
    seconds: int  # The part's time-out on a GPU.
    uses_all_gpus: bool = True
    is_timed: bool = False  # A part that measures time runs alone.


# On one card, the parts that time nothing run side by side, so the time-outs add up to 8 minutes.
PARTS = {
    "kernels": Part("kernels.check_kernels", "Every backend against the reference", 270, False),
    "stages": Part("stages.check_stages", "ZeRO stages 0 to 3 against one plain process", 270),
    "resume": Part("commands.check_resume", "A resumed run against an uninterrupted one", 270),
    "recipes": Part("commands.check_recipes", "Every recipe for a few steps", 270),
    "workflow": Part("commands.check_workflow", "Cache, train and sample with the default backend", 270),
    "layers": Part("kernels.time_layers", "The ProMoE-XL layer with each router", 70, False, True),
    "step": Part("step.time_step", "ProMoE-XL steps beside the plain loop", 140, True, True),
}
