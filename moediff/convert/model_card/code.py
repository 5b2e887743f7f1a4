"""The Python code that loads an export. Users' text enters it only through `repr`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import diffusers

from moediff.checkpoint.pretrained import INDEX_FILE
from moediff.convert.export_notes import PROMPT_PIPELINE
from moediff.convert.lora.files import DIFFUSERS_FILE, KOHYA_FILE, split_revision
from moediff.data.encoders.text_files import is_apart
from moediff.diffusion.consistency import TIMESTEP_SCALING
from moediff.errors import UserError
from moediff.families.base.stored import StoredModel
from moediff.families.base.text_conditioning import TextConditioning
from moediff.files import read_json
from moediff.hub import Repository, open_repository

if TYPE_CHECKING:  # peft is slow to import, and a whole model needs none of it.
    from moediff.convert.lora.writing import TrainedAdapter

PATH = 'path = "."  # This folder, or its name on the Hub.'
DEFAULT_PROMPT = "a red fox in the snow"


class Code(NamedTuple):
    imports: list[str]
    lines: list[str]

    @property
    def needs_moediff(self) -> bool:
        return any("moediff" in line for line in self.imports)

    def __str__(self) -> str:
        return "\n".join([*self.imports, "", PATH, *self.lines])


def model_code(stored: StoredModel, folder: Path) -> Code:
    """For the whole model that has been written to `folder`."""
    network, index = stored.network, folder / INDEX_FILE
    name = read_json(index)["_class_name"] if index.exists() else network.class_name
    if name in ("MoEDiffPipeline", PROMPT_PIPELINE):
        name = "MoEDiffPipeline"
        is_image = stored.usage.vae or network.sample_shape[0] in (1, 3)
        call = _call(_condition(stored), {"seed": 0} | ({} if is_image else {"output_type": "np"}))
        opening = _call("path", _trust(stored))
        lines = [f"pipeline = {name}.from_pretrained({opening})", f"images = pipeline({call}).images"]
        return Code([f"from moediff import {name}"], lines)
    if not hasattr(diffusers, name):
        call = _call("path", {"weights": stored.weights} | _trust(stored))
        return Code(["import moediff"], [f"model = moediff.load_model({call})"])
    if index.exists():
        imports, lines = _opening(stored, name, "path", Repository(folder, str(folder)))
        return Code(imports, [*lines, _generation(stored)])
    return Code([f"from diffusers import {name}"], [f"model = {name}.from_pretrained(path)"])


def adapter_code(adapter: "TrainedAdapter", folder: Path) -> Code:
    """For the adapter that has been written to `folder`. diffusers alone serves if the base is a pipeline."""
    stored, base, is_kohya = adapter.stored, str(adapter.notes.base), (folder / KOHYA_FILE).exists()
    pipeline_class = _pipeline_class(base) if stored.network.condition == "text" else None
    has_loader = hasattr(pipeline_class, "load_lora_weights")
    # diffusers' LCMScheduler is for DDPM alone.
    lacks_solver = stored.usage.sample.solver == "lcm" and stored.usage.objective.kind != "ddpm"
    if pipeline_class is None or (is_kohya and not has_loader) or lacks_solver:
        return _code_through_moediff(adapter, is_merged=is_kohya or bool(stored.network.layout.pieces))

    name, revision = split_revision(base)
    opening = _call(repr(name), {"revision": revision} if revision else {})
    imports, lines = _opening(
        stored, pipeline_class.__name__, opening, open_repository(base, local_files_only=True)
    )
    if has_loader:
        lines.append(
            f"pipeline.load_lora_weights(path, weight_name={KOHYA_FILE if is_kohya else DIFFUSERS_FILE!r})"
        )
    else:
        network = f"pipeline.{stored.network.component}"
        imports.append("from peft import PeftModel")
        lines.append(f"{network} = PeftModel.from_pretrained({network}, path).merge_and_unload()")
    if (sample := stored.usage.sample).solver == "lcm":
        grid = {"original_inference_steps": sample.grid_steps, "timestep_scaling": TIMESTEP_SCALING}
        settings = _call("pipeline.scheduler.config", grid | {"clip_sample": False})
        imports[0] += ", LCMScheduler"
        lines.append(f"pipeline.scheduler = LCMScheduler.from_config({settings})")
    return Code(imports, [*lines, _generation(stored)])


def _opening(stored: StoredModel, name: str, source: str, pipeline: Repository) -> Code:
    """Opens the pipeline class `name`, and gives it any text encoder that its folder lacks."""
    imports, lines, arguments = [f"from diffusers import {name}"], [], [source]
    conditioning, encoder = stored.network.conditioning(), stored.usage.text_encoder
    for part in conditioning.encoding.parts if isinstance(conditioning, TextConditioning) else ():
        if is_apart(part, pipeline):
            home = (encoder and encoder.external) or part.published_as
            imports.append(f"from transformers import {part.tokenizer_class}, {part.class_name}")
            lines.append(f"{part.folder} = {part.class_name}.from_pretrained({home!r})")
            lines.append(f"{part.tokenizer_folder} = {part.tokenizer_class}.from_pretrained({home!r})")
            arguments += [f"{each}={each}" for each in (part.folder, part.tokenizer_folder)]
    return Code(imports, [*lines, f"pipeline = {name}.from_pretrained({', '.join(arguments)})"])


def _code_through_moediff(adapter: "TrainedAdapter", is_merged: bool) -> Code:
    """peft can load only its own files, and only into a model that has their layout."""
    notes, trust = adapter.notes, _trust(adapter.stored)
    if is_merged:
        call = _call("path", {"base": notes.base} | trust)
        return Code(["import moediff"], [f"model = moediff.load_model({call})"])
    call = _call(repr(notes.base), {"weights": notes.base_weights} | trust)
    lines = [f"base = moediff.load_model({call})", "model = PeftModel.from_pretrained(base, path)"]
    return Code(["import moediff", "from peft import PeftModel"], lines)


def _pipeline_class(base: str) -> type | None:
    """diffusers' class for the base, or `None` if the base is no pipeline or is out of reach."""
    try:
        repository = open_repository(base, local_files_only=True)
        index = read_json(repository.folder / INDEX_FILE)
    except UserError:
        return None
    return getattr(diffusers, str(index.get("_class_name")), None)


def _condition(stored: StoredModel) -> str:
    prompts = stored.usage.sample.prompts
    conditions = {"text": repr(prompts[0] if prompts else DEFAULT_PROMPT), "label": "[0]", "none": ""}
    return conditions[stored.network.condition]


def _generation(stored: StoredModel) -> str:
    call = _call(_condition(stored), stored.network.pipeline_call(stored.usage))
    return "\n".join([*stored.network.pipeline_setup(stored.usage), f"images = pipeline({call}).images"])


def _trust(stored: StoredModel) -> dict[str, object]:
    return {"trust_code": True} if stored.network.own_classes else {}


def _call(first: str, arguments: Mapping[str, object]) -> str:
    return ", ".join(filter(None, [first, *(f"{name}={value!r}" for name, value in arguments.items())]))
