"""The files of text encoders and their tokenizers: finding, loading and copying them."""

import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import torch

from moediff.checkpoint.pretrained import INDEX_FILE, check_spare_tensors, limiting_tensors, spare_tensors
from moediff.checkpoint.weight_files import TRANSFORMERS, WeightFiles, fetch_weights
from moediff.console import quiet_transformers
from moediff.data.config import TextEncoderConfig
from moediff.data.encoders.encodings import Encoding, Part
from moediff.errors import UserError, explanation
from moediff.files import read_json
from moediff.hub import Repository, is_hub_name, open_encoder_repository

logger = logging.getLogger(__name__)

PROCESSOR_TEMPLATE = "chat_template.json"  # Older processors keep their template apart from their tokenizer.
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".h5", ".msgpack", ".onnx")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "spiece.model",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    PROCESSOR_TEMPLATE,
)


class Encoders(NamedTuple):
    path: str  # For a name on the Hub, it has the commit.
    pipeline_settings: dict[str, Any]  # Empty for an encoder by itself.
    tokenizers: list[Any]
    modules: list[Any]


class _Home(NamedTuple):
    """Where one part's files are."""

    repository: Repository
    folder: str
    tokenizer_folder: str

    def fetch(self) -> WeightFiles:
        if not self.repository.fetch(file := _inside(self.folder, "config.json")):
            raise UserError(f"It has no {file}.")
        self.repository.fetch(*(_inside(self.tokenizer_folder, file) for file in TOKENIZER_FILES))
        return fetch_weights(self.repository, self.folder, TRANSFORMERS)


def load_encoders(encoding: Encoding, config: TextEncoderConfig, dtype: torch.dtype) -> Encoders:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would not survive a worker's fork.
    with _explained(encoding, config):
        repository, index = _open(config)
    found = Encoders(repository.origin if is_hub_name(repository.origin) else str(config.path), index, [], [])
    for part in encoding.parts:
        lies_apart = is_apart(part, repository)
        with _explained(encoding, config, part if lies_apart else None):
            if lies_apart:
                logger.info("Reading %s from %s.", part.folder, name := config.external or part.published_as)
                home = _Home(open_encoder_repository(str(name)), "", "")
            elif index or part is not encoding.parts[0]:
                home = _Home(repository, part.folder, part.tokenizer_folder)
            else:
                home = _Home(repository, "", "")
            found.modules.append(_load_module(part, home, config, dtype))
            found.tokenizers.append(_load_tokenizer(part, home))
    return found


def copy_encoders(encoding: Encoding, config: TextEncoderConfig, out: Path) -> dict[str, Any]:
    """Copy the encoders of a pipeline into another, as they are. Returns their entries for its index."""
    entries = {}
    with _explained(encoding, config):
        repository, index = _open(config)
        if not index:
            raise UserError("It is no pipeline.")
        for part in encoding.parts:
            classes = {part.folder: part.class_name, part.tokenizer_folder: "PreTrainedTokenizerFast"}
            for name, class_name in classes.items():
                entries[name] = index[name] if any(index.get(name) or ()) else ["transformers", class_name]
            if is_apart(part, repository):
                logger.info("Give the pipeline its %s and %s, which stay apart.", *classes)
                continue
            weights = _Home(repository, part.folder, part.tokenizer_folder).fetch()
            present = [name for folder in classes for name in repository.matching(f"{folder}/*")]
            indexes = [name for name in present if ".index." in name and _lists(repository, name, weights)]
            settings = [name for name in present if not (name.endswith(WEIGHT_SUFFIXES) or ".index." in name)]
            _copy(repository, [*weights.names, *indexes, *repository.fetch(*settings)], weights.variant, out)
    return entries


def _lists(repository: Repository, index: str, weights: WeightFiles) -> bool:
    """Whether `index` is that of these shards, and not of another variant's."""
    shards = read_json(repository.folder / index)["weight_map"].values() if repository.fetch(index) else ()
    return PurePosixPath(weights.names[0]).name in shards


def _open(config: TextEncoderConfig) -> tuple[Repository, dict[str, Any]]:
    repository = open_encoder_repository(str(config.path))
    return repository, read_json(repository.folder / INDEX_FILE) if repository.fetch(INDEX_FILE) else {}


def is_apart(part: Part, pipeline: Repository) -> bool:
    return bool(part.published_as and not pipeline.fetch(f"{part.folder}/config.json"))


def _copy(repository: Repository, names: Iterable[str], variant: str | None, out: Path) -> None:
    """A variant's files get the plain names, as the new pipeline has no other weights."""

    def plain(text: str) -> str:
        return re.sub(rf"\.{variant}(?=[-.])", "", text) if variant else text

    for name in names:
        (target := out / plain(name)).parent.mkdir(parents=True, exist_ok=True)
        if ".index." in name:
            target.write_text(plain((repository.folder / name).read_text()))
        else:
            shutil.copyfile(repository.folder / name, target)


def _load_module(part: Part, home: _Home, config: TextEncoderConfig, dtype: torch.dtype) -> Any:
    options = {
        "subfolder": home.folder,
        "dtype": dtype,
        "output_loading_info": True,
        **home.fetch().arguments,
    }
    with quiet_transformers() as transformers, limiting_tensors():
        module_class = getattr(transformers, part.class_name)
        module, report = module_class.from_pretrained(home.repository.folder.resolve(), **options)
    if missing := min(report["missing_keys"], default=None):
        raise ValueError(f"it is not a complete {part.class_name}: it lacks {missing}")
    check_spare_tensors(spare_tensors(module, report), config.path, bool(config.fingerprint))
    return module


def _load_tokenizer(part: Part, home: _Home) -> Any:
    folder = home.repository.folder.resolve() / home.tokenizer_folder
    with quiet_transformers() as transformers:
        tokenizer = getattr(transformers, part.tokenizer_class).from_pretrained(folder)
    if len(tokenizer) - len(tokenizer.all_special_tokens) <= 1:  # transformers makes up an empty one.
        raise ValueError("its tokenizer's files are missing")
    if (folder / PROCESSOR_TEMPLATE).exists():
        tokenizer.chat_template = read_json(folder / PROCESSOR_TEMPLATE)["chat_template"]
    return tokenizer


def _inside(folder: str, file: str) -> str:
    return PurePosixPath(folder, file).as_posix()


@contextmanager
def _explained(encoding: Encoding, config: TextEncoderConfig, apart: Part | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and the hub report a missing model in many ways.
        if isinstance(error, OSError) and error.errno:  # Such as a full disk, which no other path would cure.
            raise
        if apart:
            raise UserError(
                f"Cannot load the text encoder {config.external or apart.published_as}. "
                f"{explanation(error)}.\n"
                f"Set text_encoder.external to the folder or the Hugging Face name of a {apart.class_name}, "
                f"or put it and its tokenizer into the pipeline as {apart.folder} and "
                f"{apart.tokenizer_folder}."
            ) from error
        classes = " and a ".join(part.class_name for part in encoding.parts if not part.published_as)
        raise UserError(
            f"Cannot load the text encoder {config.path}. {explanation(error)}.\n"
            "Set text_encoder.path to the folder or the Hugging Face name of a diffusers pipeline that "
            f"holds a {classes}{'' if len(encoding.parts) > 1 else ', or of that encoder itself'}."
        ) from error
