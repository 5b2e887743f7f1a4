"""The card's text and its metadata. It names no local path, except an adapter's base in the loading code."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import ModelCard, ModelCardData, constants
from huggingface_hub.file_download import repo_folder_name

from moediff import __version__
from moediff.adapters.lora.settings import LoraSettings
from moediff.checkpoint.manifest import IMPORTED, RunState
from moediff.config.schema import RunConfig
from moediff.config.section import validate
from moediff.convert.lora.files import CARD_FILE, KOHYA_FILE
from moediff.convert.model_card.code import Code, adapter_code, model_code
from moediff.families.base.stored import StoredModel
from moediff.hub import NAME

if TYPE_CHECKING:
    from moediff.convert.lora.writing import TrainedAdapter

MOST_NAMES = 20
TASKS = {"text": "text-to-image", "none": "unconditional-image-generation"}  # The Hub has none for labels.
CONDITIONS = {"text": "A caption", "label": "A class label", "none": "Nothing"}
Rows = Mapping[str, object]


def write_model_card(stored: StoredModel, run: RunState | None, folder: Path) -> None:
    """`run` is that of the model's checkpoint, if it was exported from one."""
    merged = " A LoRA is merged into its weights." if run and run.config.get("lora") else ""
    summary = f"A {_text(stored.network.class_name)} that was exported with moediff {__version__}.{merged}"
    _write(folder, stored, run, summary, model_code(stored, folder))


def write_adapter_card(adapter: "TrainedAdapter", run: RunState | None, folder: Path) -> None:
    summary = (
        f"A low-rank adapter for a {_text(adapter.stored.network.class_name)}, exported with moediff "
        f"{__version__}. It needs its base model, whose licence applies to that model."
    )
    if (folder / KOHYA_FILE).exists():
        summary += f" For ComfyUI, copy `{KOHYA_FILE}` into `models/loras`, and use the Load LoRA node."
    _write(folder, adapter.stored, run, summary, adapter_code(adapter, folder), adapter.notes.base)


def _write(
    folder: Path,
    stored: StoredModel,
    run: RunState | None,
    summary: str,
    code: Code,
    adapted: str | None = None,
) -> None:
    """`adapted` is the base of an adapter, which `--base` may have moved since training."""
    network, config, is_adapter = stored.network, run.config if run else {}, adapted is not None
    base = _on_hub(adapted or (config.get("base") or {}).get("path") or config.get("init_from"), "model")
    dataset = _on_hub((config.get("data") or {}).get("path"), "dataset")
    tags = {
        "moediff": True,
        "lora": is_adapter,
        "latent-consistency": stored.usage.sample.solver == "lcm",
        "mixture-of-experts": network.moe is not None,
    }
    metadata = ModelCardData(
        library_name="moediff" if code.needs_moediff else "diffusers",
        pipeline_tag=TASKS.get(network.condition) if network.is_denoiser else None,
        tags=[tag for tag, applies in tags.items() if applies],
        base_model=base,
        base_model_relation=base and ("adapter" if is_adapter else "finetune"),
        datasets=dataset and [dataset],
    )
    needs = ["This code needs the moediff package."] * code.needs_moediff
    if network.own_classes:
        needs.append(f"It imports {_listed(network.own_classes)}, whose code is not in this folder.")
    sections = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {_text(network.class_name)}{' adapter' * is_adapter}",
        summary,
        _table(_model_rows(stored, is_adapter)),
        "## Loading",
        f"```python\n{code}\n```",
        " ".join(needs),
        "## Training",
        _training(run, base, dataset),
    ]
    ModelCard("\n\n".join(filter(None, sections)) + "\n").save(folder / CARD_FILE)


def _model_rows(stored: StoredModel, is_adapter: bool) -> Rows:
    network, usage, sample = stored.network, stored.usage, stored.usage.sample
    which = "The moving average (EMA)" if stored.weights == "ema" else "The live weights"
    rows: dict[str, object] = {
        "Network": _text(network.describe()),
        "Parameters of the base"
        if is_adapter
        else "Parameters": f"{sum(map(math.prod, stored.shapes.values())):,}",
        "Weights": stored.step and f"{which} at step {stored.step:,}",
    }
    if not network.is_denoiser:
        return rows
    shape = " × ".join(map(str, network.sample_shape))
    interval = " at noise levels {:g} to {:g}".format(*levels) if (levels := sample.guidance_interval) else ""
    return rows | {
        "Generates": f"{'Latents' if usage.vae or stored.lacks_vae else 'Images'} of {shape}",
        "Conditioned on": CONDITIONS[network.condition],
        "Classes": network.num_classes
        and f"{network.num_classes:,}" + (f": {_listed(stored.class_names)}" if stored.class_names else ""),
        "Objective": usage.objective.kind,
        "Sampling": f"{sample.solver or usage.objective.solvers[0]}, {sample.steps} steps, "
        f"guidance {sample.guidance:g}{interval}",
    }


def _training(run: RunState | None, base: str | None, dataset: str | None) -> str:
    if run is None or run.data_fingerprint == IMPORTED:
        return "These weights were converted from files that do not record how they were trained."
    config, progress = run.config, run.progress
    # Validating fills in the keys that earlier releases lacked.
    shared = validate(RunConfig, {key: config[key] for key in RunConfig.model_fields if key in config})
    optimizer, ema, data = shared.optimizer, shared.ema, config.get("data") or {}
    recorded, lcm = config.get("base") or {}, config.get("lcm")
    rows = {
        "Recipe": _text(config.get("recipe", "pretrain")),
        "Base": recorded and f"{_text(base or 'A local model')}, checksum {_text(recorded['checksum'])}",
        "Started from": config.get("init_from")
        and _text(_on_hub(config["init_from"], "model") or "Earlier weights"),
        "Adapter": config.get("lora") and _adapter(LoraSettings.model_validate(config["lora"])),
        "Distillation": lcm and f"Guidance {lcm['guidance']:g}, on a grid of {lcm['grid_steps']} steps",
        "Data": _text(", ".join(filter(None, [dataset, data.get("kind")]))),
        "Steps": f"{progress.step:,}, with {progress.examples_seen:,} samples in all",
        "Global batch size": f"{shared.train.global_batch_size:,}",
        "Optimizer": f"{_text(optimizer.name)}, learning rate {optimizer.lr:g}, "
        f"schedule {_text(optimizer.schedule)}",
        "EMA decay": ema.enabled and str(ema.decay),
        "Precision": shared.train.precision,
        "Seed": str(shared.seed),
    }
    return _table(rows)


def _adapter(lora: LoraSettings) -> str:
    kind = ("DoRA" if lora.dora else "LoRA") + " with rsLoRA's scale" * lora.rslora
    targets = _listed(lora.targets) if lora.targets else "all linear and convolutional layers and experts"
    table = ", with a label table for its own classes" if lora.new_classes else ""
    return f"{kind}, rank {lora.rank}, alpha {lora.alpha:g}, on {targets}{table}"


def _on_hub(source: Any, kind: str) -> str | None:
    """The repository that `source` names. A relative path looks the same, so it must have been downloaded."""
    if not (isinstance(source, str) and (match := NAME.fullmatch(source))):
        return None
    name = match["repository"]
    cached = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type=kind))
    return name if re.fullmatch("[0-9a-f]{40}", match["revision"] or "") or cached.is_dir() else None


def _table(rows: Rows) -> str:
    """Rows with an empty value are left out."""
    return "\n".join(
        ["| | |", "| --- | --- |", *(f"| {name} | {value} |" for name, value in rows.items() if value)]
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - MOST_NAMES:,} more" if len(names) > MOST_NAMES else ""
    return ", ".join(map(_text, names[:MOST_NAMES])) + more


def _text(text: object) -> str:
    """Markdown that shows `text` as it is, on one line. An underscore inside a word needs no escape."""
    printable = "".join(each if each.isprintable() else " " for each in str(text))
    return re.sub(r"[\\`*\[\]<>|&~$!#:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", r"\\\g<0>", printable)
