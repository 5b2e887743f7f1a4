"""From a checkpoint of the ProMoE, DiffMoE or DiT repository to a run folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from moediff.checkpoint.writer import Piece
from moediff.config.loading import as_literal, resolve
from moediff.config.section import flatten, validate
from moediff.convert.upstream.checkpoint_file import (
    UpstreamCheckpoint,
    read_upstream_checkpoint,
)
from moediff.convert.upstream.dit_layout import UpstreamLayout
from moediff.convert.upstream.null_routing import upstream_null_routing
from moediff.convert.upstream.translation import merged, published_settings
from moediff.errors import UserError, either
from moediff.files import user_path
from moediff.models.presets import PRESETS
from moediff.recipes.denoise.presets import PretrainConfig
from moediff.recipes.denoise.upstream_yaml import Settings, read_settings
from moediff.recipes.registry import allow_own_classes
from moediff.recipes.start import start
from moediff.tools.importing.run_folder import write_run
from moediff.tools.importing.shape_check import require_fit

UPSTREAM_GUIDED_CHANNELS = 3


def import_checkpoint(
    file: Path, name: str, overrides: Sequence[str], out: Path, trust_code: bool = False
) -> list[str]:
    settings = _read_yaml_or_preset(name)
    source = read_upstream_checkpoint(file)
    config = _config_for(source, file, settings, overrides, out)
    allow_own_classes(config, user_path(name), trust_code)
    _require_fit(source, file, name, UpstreamLayout(start(config).network.build()))
    changes, notes = upstream_null_routing(source, config.model)

    found = start(_changed(config, changes) if changes else config)
    config, network, model = found.config, found.network, found.network.build()
    write_run(out, config, network, source.step, _pieces(source, UpstreamLayout(model)))
    return [
        *settings.notes,
        f"{file} is {source.origin}.",
        f"Model: {network.describe()}, {config.model.num_heads} heads, {model.num_parameters():,} parameters",
        f"Objective: {config.objective.kind}",
        source.describe_weights(),
        *notes,
        f"Run: {out}",
    ]


def _read_yaml_or_preset(name: str) -> Settings:
    if name in PRESETS and not user_path(name).is_file():
        values = {"model": {"preset": name}, "train": {}, **published_settings()}
        return Settings(values, [], upstream="preset")
    return read_settings(name)


def _config_for(
    source: UpstreamCheckpoint, file: Path, settings: Settings, overrides: Sequence[str], out: Path
) -> PretrainConfig:
    written = settings.without_data() | as_literal({"output_dir": str(out)})
    values = resolve(PretrainConfig, written, overrides)
    kind = flatten(values).get("objective.kind")
    is_overridden = any(override.startswith(("objective.kind=", "objective=")) for override in overrides)
    # Weights do not show their objective, and sampling with the wrong one gives noise.
    if kind is None and len(source.objectives) > 1:
        raise UserError(
            f"{file} is {source.origin}, and does not say what it was trained to predict.\n"
            f"Give its YAML as --config, or add objective.kind={either(source.objectives)}."
        )
    if kind is not None and kind not in source.objectives and not is_overridden:
        raise UserError(
            f"{file} is {source.origin}, which means the objective {either(source.objectives)}, "
            f"but --config describes {kind}.\nAdd objective.kind=... to say which is right."
        )

    kind = kind or source.objectives[0]
    config = validate(PretrainConfig, merged({"objective": {"kind": kind}}, values))
    if kind == "ddpm" and "guided_channels" not in config.sample.model_fields_set:
        channels = min(UPSTREAM_GUIDED_CHANNELS, config.model.in_channels)
        config = _changed(config, {"sample": {"guided_channels": channels}})
    return config


def _changed(config: PretrainConfig, changes: dict[str, Any]) -> PretrainConfig:
    return validate(PretrainConfig, merged(config.model_dump(mode="json"), changes))


def _require_fit(source: UpstreamCheckpoint, file: Path, name: str, layout: UpstreamLayout) -> None:
    for part, state in source.states.items():
        hints = " ".join(layout.hints(state))
        advice = f"Its shapes suggest {hints}" if hints else "Overrides can change single model keys."
        cure = f"Give the config that it was trained with. {advice}"
        require_fit(state, layout.shapes, part=part, file=file, config=name, cure=cure)


def _pieces(source: UpstreamCheckpoint, layout: UpstreamLayout) -> Iterator[Piece]:
    """The EMA gets its own position table and thresholds, since upstream's can differ from the live ones."""
    for prefix, state in zip(("weights", "ema"), source.states.values(), strict=False):
        for name in layout.parts:
            tensor = layout.assemble(name, state)
            yield Piece(f"{prefix}/{name}", tensor.shape, 0, tensor)
