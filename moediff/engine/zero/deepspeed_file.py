"""Reading a DeepSpeed file, and keeping only the keys that are known to train correctly."""

import difflib
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import hjson

from moediff.config.schema import RunConfig
from moediff.config.section import flatten
from moediff.engine.zero import deepspeed_keys as keys
from moediff.engine.zero.deepspeed_keys import ZERO
from moediff.errors import UserError, summary
from moediff.files import bundled_folder, check_nesting, find_settings_file, read_settings_text

AUTO = "auto"  # In files for accelerate or Hugging Face's Trainer, this leaves a value to the caller.


@dataclass(frozen=True)
class DeepSpeedFile:
    """A user's or a bundled JSON file that has passed our checks."""

    path: Path
    settings: dict[str, Any]
    notes: list[str] = field(default_factory=list)  # Warnings about keys that have no effect.

    @property
    def bf16_weights(self) -> bool:
        return bool(self.settings.get("bf16", {}).get("enabled"))


def read_deepspeed_file(config: RunConfig) -> DeepSpeedFile:
    stage, name = config.parallel.zero_stage, config.parallel.deepspeed_config
    path = (
        find_settings_file(name, "ds_configs", ".json")
        if name
        else bundled_folder("ds_configs") / f"zero{stage}.json"
    )
    written = _normalise_old_keys(_parse(path))
    file = DeepSpeedFile(path, {}, list(_remove_auto_sections(path, written, config)))
    unused: dict[str, dict[str, None]] = {}
    for key, value in _values(written):
        if reason := _classify(file, key, value):
            shown = (keys.entry_for(key) or key.partition(".")[0]).removeprefix(f"{ZERO}.")
            unused.setdefault(reason, {})[shown] = None
    for reason, names in unused.items():
        verb = "is" if len(names) == 1 else "are"
        file.notes.append(f"{path} sets {', '.join(names)}, which {verb} not used: {reason}.")
    _check_against_run(file, config)
    return file


def _classify(file: DeepSpeedFile, key: str, value: Any) -> str | None:
    """Put the key into the file's settings, or refuse it, or say why it is left out."""
    entry, section = keys.entry_for(key), key.partition(".")[0]
    if entry is None:
        if section in (ZERO, "bf16", "data_types"):
            (nearest,) = difflib.get_close_matches(key, keys.KNOWN, n=1, cutoff=0)
            raise UserError(f"{file.path}: unknown key {key}. Did you mean {nearest}?")
        return "neither DeepSpeed nor moediff knows that"
    if entry in keys.REFUSED and keys.REFUSED[entry][0](value):
        named = f"{entry}.enabled" if entry in keys.SWITCHED_SECTIONS else key
        raise UserError(f"{file.path} sets {named}, but {keys.REFUSED[entry][1]}.")
    if key == "communication_data_type" and value != "fp32":
        return "train.precision in the YAML sets the dtype in which gradients are sent"
    if key == "steps_per_print" and not (isinstance(value, int | float) and value >= 1):
        return "it is not a positive number of steps"
    if entry in keys.PASSED_ON or entry in keys.FROM_YAML:
        *sections, name = key.split(".")
        home = file.settings
        for each in sections:
            home = home.setdefault(each, {})
        home[name] = value
    return keys.SET_ASIDE.get(entry)


def _values(section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values by dotted key, except those that are "auto", null or in a disabled section."""
    for name, value in section.items():
        key = prefix + name
        if value in (AUTO, None):
            continue
        if not isinstance(value, dict) or key in (f"{ZERO}.zenflow", f"{ZERO}.reflow"):
            yield key, value
        elif key not in keys.SWITCHED_SECTIONS or value.get("enabled") not in (AUTO, None, False):
            yield from _values(value, f"{key}.")


def _remove_auto_sections(path: Path, written: dict[str, Any], config: RunConfig) -> Iterator[str]:
    """Remove an optimizer and a scheduler that leave their values to the caller, with a note on each."""
    ours = config.optimizer
    known = ours.model_dump(mode="json") | {
        "last_batch_iteration": -1,
        "warmup_min_lr": ours.warmup_start * ours.lr if ours.warmup_steps or ours.warmup_epochs else 0,
        "warmup_max_lr": ours.lr,
        "warmup_num_steps": ours.warmup_steps,
        "total_num_steps": config.train.steps,
    }
    for name, key, used in ("optimizer", "name", ours.name), ("scheduler", "schedule", ours.schedule):
        section = written.get(name)
        if not isinstance(section, dict) or AUTO not in flatten(section).values():
            continue
        del written[name]
        for place, value in _values(section):
            argument = place.removeprefix("params.")
            if not isinstance(value, str | bool) and value != known.get(argument):
                raise UserError(
                    f"{path} sets {name}.{place} to {value}, but the YAML's optimizer section sets the "
                    f'{name}, and has {known.get(argument, "no such value")}. Set it to "auto".'
                )
        yield (
            f"{path} leaves its {name} ({section.get('type', AUTO)}) to the YAML, "
            f"where optimizer.{key} is {used}."
        )


def _normalise_old_keys(written: dict[str, Any]) -> dict[str, Any]:
    zero = written.get(ZERO)
    if isinstance(zero, bool):
        return written | {ZERO: {"stage": int(zero)}}
    if not isinstance(zero, dict):
        return written
    zero = {f"stage3_{key}" if key in keys.STAGE_3_KEYS else key: value for key, value in zero.items()}
    for old, new in keys.OLD_OFFLOAD_KEYS.items():
        if zero.pop(old, None) not in (AUTO, None, False):
            zero.setdefault(new, {"device": "cpu"})
    return written | {ZERO: zero}


def _check_against_run(file: DeepSpeedFile, config: RunConfig) -> None:
    path, stage = file.path, config.parallel.zero_stage
    file_stage = file.settings.get(ZERO, {}).get("stage", stage)
    if file_stage not in range(4):
        raise UserError(f"{path}: zero_optimization.stage should be 0, 1, 2 or 3, but is {file_stage!r}.")
    if file_stage != stage:
        raise UserError(
            f"{path} is for ZeRO stage {file_stage}, but parallel.zero_stage is {stage}. "
            f"Set parallel.zero_stage={file_stage}, or use a file for stage {stage}."
        )
    for key, lowest_stage in (("offload_optimizer", 1), ("offload_param", 3)):
        if stage < lowest_stage and flatten(file.settings).get(f"{ZERO}.{key}.device") == "cpu":
            raise UserError(
                f"{path} sets {key}, which does nothing below ZeRO stage {lowest_stage}. Remove it."
            )
    if file.bf16_weights and stage == 0:
        raise UserError(
            f"{path} sets bf16.enabled, which at ZeRO stage 0 leaves the experts out of the gradient norm. "
            "Use stage 1, 2 or 3, or remove it and set train.precision=bf16."
        )
    if file.bf16_weights and config.train.precision not in ("auto", "bf16"):
        raise UserError(f"{path} sets bf16.enabled, so train.precision must be bf16 or auto.")


def _parse(path: Path) -> dict[str, Any]:
    """Parse the file as Hjson, as DeepSpeed does, so that comments and trailing commas are allowed."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise UserError(f"{path} sets {repeated[0]} twice. Keep one.")
        return dict(pairs)

    text = read_settings_text(path)
    try:
        try:  # Hjson lacks the `Infinity` that accelerate writes.
            settings = json.loads(text, object_pairs_hook=without_repeats)
        except json.JSONDecodeError:
            settings = hjson.loads(text, object_pairs_hook=without_repeats)
    except hjson.HjsonDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    except UserError:
        raise
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON. {summary(error)}.") from None
    if not isinstance(settings, dict) or not text.strip():
        raise UserError(f"{path} should hold one JSON object.")
    check_nesting(settings, path)
    for section, kinds in ((ZERO, dict | bool), ("bf16", dict)):
        if misspelt := difflib.get_close_matches(section, settings.keys() - {section}, cutoff=0.85):
            raise UserError(f"{path}: unknown key {misspelt[0]}. Did you mean {section}?")
        if settings.get(section) not in (AUTO, None) and not isinstance(settings[section], kinds):
            raise UserError(f"{path}: {section} should be a JSON object.")
    return settings
