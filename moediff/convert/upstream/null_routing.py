"""With other than 1000 classes, ProMoE's code sends the null label to the routed experts."""

from typing import Any

from moediff.convert.upstream.checkpoint_file import UpstreamCheckpoint
from moediff.models.dit_config import DiTConfig

UPSTREAM_NULL_LABEL = 1000  # ProMoE's routers test for this label, whatever the class count.


def upstream_null_routing(source: UpstreamCheckpoint, model: DiTConfig) -> tuple[dict[str, Any], list[str]]:
    """The changes to the config with which the imported model routes as it was trained, and notes on them."""
    moe, classes = model.moe, model.num_classes
    if moe is None or not getattr(moe, "unconditional_expert", False) or classes == UPSTREAM_NULL_LABEL:
        return {}, []
    if classes > UPSTREAM_NULL_LABEL:
        return {}, [
            "Warning: unless it was fixed, ProMoE's code gave the unconditional expert class 1000 rather "
            "than the null label. Here it gets the null label, so the outputs for those two differ."
        ]
    biases = (
        tensor
        for state in source.states.values()
        for key, tensor in state.items()
        if f".experts.{moe.num_experts}." in key and key.endswith(".bias")
    )
    # Biases start at zero, so this expert was trained and the code had been fixed.
    if any(bias.any() for bias in biases):
        return {}, []
    return {"model": {"moe": {"unconditional_expert": False}}}, [
        "The unconditional expert is left out: ProMoE's code neither trains nor uses it below 1000 classes."
    ]
