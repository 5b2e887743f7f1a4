"""From a checkpoint of DDAE (Xiang et al.) to a run folder."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from moediff.checkpoint.writer import Piece
from moediff.config.loading import as_literal, read_yaml, resolve
from moediff.config.section import flatten, validate
from moediff.convert.upstream.checkpoint_file import load_torch_file
from moediff.convert.upstream.ddae_layout import DdaeLayout
from moediff.errors import UserError
from moediff.recipes.denoise.pixel import PixelRecipe
from moediff.recipes.denoise.presets import PixelConfig
from moediff.tools.importing.run_folder import write_run
from moediff.tools.importing.shape_check import require_fit

# For each of our prefixes: the file's entry, and the prefix of the network's keys in that entry.
PARTS = {
    "weights": ("MODEL", re.compile(r"(module\.|_orig_mod\.)*nn_model\.")),
    "ema": ("EMA", re.compile(r"ema_model\.(module\.|_orig_mod\.)*nn_model\.")),
}


def import_checkpoint(
    file: Path, name: str, overrides: Sequence[str], out: Path, trust_code: bool = False
) -> list[str]:
    written = read_yaml(name)[1] | as_literal({"output_dir": str(out)})
    values = resolve(PixelConfig, written, overrides) | {"init_from": None}
    if "objective.kind" not in flatten(values):
        raise UserError(
            f"Neither {file} nor {name} says what it was trained for. Add objective.kind=ddpm or edm."
        )
    found = PixelRecipe.starting_point(validate(PixelConfig, values), trust_code)
    config, network = found.config, found.network
    content, model = load_torch_file(file), network.build()
    states, layout = _states(content, file), DdaeLayout(model)
    cure = "Give the config of its network, with augment_probability if it was trained with that."
    for prefix, state in states.items():
        require_fit(state, layout.shapes, part=PARTS[prefix][0], file=file, config=name, cure=cure)
    step = _step(content, file)
    pieces = (
        Piece(f"{prefix}/{key}", tensor.shape, 0, tensor)
        for prefix, state in states.items()
        for key in layout.keys
        for tensor in [layout.tensor(key, state)]
    )
    write_run(out, config, network, step, pieces)
    return [
        f"{file} is a checkpoint of DDAE's trainer.",
        f"Model: PixelUNet, {model.num_parameters():,} parameters",
        f"Taken from {name}, as the file does not show them: objective.kind={config.objective.kind}, "
        f"model.head_dim={config.model.head_dim or 'null'}",
        f"Weights: live and EMA, at step {step:,}",
        f"Run: {out}",
    ]


def _states(content: Any, file: Path) -> dict[str, dict[str, Any]]:
    states = {}
    for prefix, (entry, pattern) in PARTS.items():
        state = content.get(entry) if isinstance(content, Mapping) else None
        keys = [str(key) for key in state] if isinstance(state, Mapping) else []
        states[prefix] = {
            key[found.end() :]: content[entry][key] for key in keys if (found := pattern.match(key))
        }
        if not states[prefix]:
            raise UserError(
                f"{file} holds no network under {entry}. Give a model_<epoch>.pth that DDAE's trainer wrote."
            )
    return states


def _step(content: Mapping[str, Any], file: Path) -> int:
    """The number of updates, which DDAE records only in its EMA."""
    step = content["EMA"].get("step", 0)
    step = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    if not (isinstance(step, int | float) and step >= 0 and step % 1 == 0):
        raise UserError(f"The step in {file} should be a whole number, but is {step!r}.")
    return int(step)
