"""Parts of a diffusers pipeline. No file can run code: no pickles, and only the libraries' classes."""

from importlib import import_module
from typing import Any

from torch import nn

from moediff.checkpoint.pretrained import INDEX_FILE, check_spare_tensors, limiting_tensors, spare_tensors
from moediff.config.pipeline import ComponentConfig, PipelineConfig
from moediff.errors import UserError, either, summary
from moediff.files import located, read_json, user_path

LIBRARIES = ("diffusers", "transformers")


def load_component(pipeline: PipelineConfig, name: str, model_class: Any) -> Any:
    changes = pipeline.components.get(name, ComponentConfig())
    if changes is None:
        return None
    if changes.path is None:
        source, subfolder = _required_path(pipeline, name), changes.subfolder or name
    else:
        source, subfolder = changes.path, changes.subfolder or ""
    model_class = model_class or _indexed_class(_required_path(pipeline, name), name)
    try:
        return _from_pretrained(model_class, located(source), subfolder, changes.config)
    except Exception as error:  # The libraries report a missing or unfit file in many ways.
        reason = error if isinstance(error, UserError) else summary(error)
        raise UserError(f"Cannot load the component {name} from {source}. {reason}.") from error


def component_names(pipeline: PipelineConfig) -> list[str]:
    """The components in the pipeline's index. A recipe that names its components' classes needs no index."""
    try:
        index = _read_index(pipeline.path) if pipeline.path else {}
    except UserError:
        return []
    return [name for name, entry in index.items() if isinstance(entry, list)]


def _from_pretrained(model_class: Any, source: str, subfolder: str, config: dict[str, Any]) -> Any:
    if not issubclass(model_class, nn.Module):  # A scheduler or a tokenizer.
        return _checked(model_class.from_pretrained(source, subfolder=subfolder, **config), config)
    with limiting_tensors():
        model, report = model_class.from_pretrained(
            source, subfolder=subfolder, use_safetensors=True, output_loading_info=True, **config
        )
    check_spare_tensors(spare_tensors(model, report), source, is_expected=bool(config))
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"Its files lack {len(missing)} tensor(s), such as {missing[0]}")
    return _checked(model.float(), config)


def _checked(component: Any, config: dict[str, Any]) -> Any:
    """Refuse settings that `component` does not know, which diffusers would ignore."""
    known = getattr(component, "config", None)
    if isinstance(known, dict) and (unknown := sorted(config.keys() - known.keys())):
        raise UserError(f"{type(component).__name__} has no setting {unknown[0]}")
    return component


def _required_path(pipeline: PipelineConfig, name: str) -> str:
    if pipeline.path is None:
        raise UserError(f"The recipe asks for the component {name}. Set pipeline.path to a diffusers folder.")
    return pipeline.path


def _indexed_class(source: str, name: str) -> Any:
    index = _read_index(source)
    entries = {key: entry for key, entry in index.items() if isinstance(entry, list) and len(entry) == 2}
    entries = {key: entry for key, entry in entries.items() if all(isinstance(part, str) for part in entry)}
    if name not in entries:
        raise UserError(f"{source} has no component {name}{f', only {either(entries)}' if entries else ''}.")
    library, class_name = entries[name]
    found = getattr(import_module(library), class_name, None) if library in LIBRARIES else None
    if not (isinstance(found, type) and hasattr(found, "from_pretrained")):
        raise UserError(
            f"The {name} of {source} is a {library}.{class_name}, which is not a class of "
            f"{either(LIBRARIES)}.\n"
            f"Import the class yourself, and call self.component({name!r}, TheClass)."
        )
    return found


def _read_index(source: str) -> dict[str, Any]:
    if user_path(source).exists():
        return read_json(user_path(source) / INDEX_FILE)
    from huggingface_hub import hf_hub_download

    try:
        return read_json(user_path(hf_hub_download(source, INDEX_FILE)))
    except Exception as error:  # The hub reports a missing model in many ways.
        raise UserError(
            f"pipeline.path: {source} is neither a folder here nor a pipeline on Hugging Face. "
            f"{summary(error)}."
        ) from error
