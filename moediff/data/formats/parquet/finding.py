"""From `data.path` to parquet files on disk. It is a file, a pattern, a folder or a name on the Hub."""

import glob
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, errors, list_repo_files, snapshot_download

from moediff.data.config import DataConfig
from moediff.data.files.index import Index, json_at, pack_json, stored_index, watching
from moediff.data.files.listing import listed_folder, walk
from moediff.data.files.splits import SPLIT_WORDS, split_in
from moediff.data.formats.parquet.layout import CARD, SUFFIXES, Card, files_of_split, warn_of_missing
from moediff.data.source import existing_path
from moediff.data.workers import warn_once
from moediff.errors import UserError, summary
from moediff.files import user_path
from moediff.hub import NAME


class Found(NamedTuple):
    files: list[Path]
    class_names: dict[str, list[str]]  # By column, from the data set's card.
    pinned_name: str | None = None  # `owner/name@commit`, for a data set on the Hub.


def find_files(config: DataConfig) -> Found:
    path = user_path(str(config.path))
    if path.is_dir():
        card = Card(path, config.subset)
        names = files_of_split(_names_below(path), card, config)
        found = Found([path / name for name in names], card.class_names)
    elif _is_hub_name(str(config.path)):
        found = _download(config)
    else:
        found = Found(_named_files(path, config), {})
    if not path.is_file():
        warn_of_missing(found.files)
    return found


def _names_below(folder: Path) -> list[str]:
    """Those of the parquet files. They are indexed, because a million images may lie beside them."""

    def build() -> Index:
        folders = list(walk(listed_folder(folder)))
        names = [
            each.prefix + name for each in folders for name in each.files if name.lower().endswith(SUFFIXES)
        ]
        return {"names": pack_json(names)} | watching(each.path for each in folders)

    return json_at(stored_index("parquet files", [folder], build), "names")


def _named_files(path: Path, config: DataConfig) -> list[Path]:
    if not path.exists() and glob.has_magic(str(path)):
        matches = glob.glob(str(path), recursive=True)  # noqa: PTH207
        if not (files := sorted(Path(name) for name in matches if name.lower().endswith(SUFFIXES))):
            raise UserError(
                f"No .parquet file matches data.path, {path} (the working folder is {Path.cwd()})."
            )
    else:
        files = [existing_path(config)]
    split = config.split and SPLIT_WORDS.get(config.split.lower(), config.split)
    if config.subset or (split and any(split_in(file.name) != split for file in files)):
        raise UserError(
            f"data.path names the files themselves, such as {files[0]}, so data.split and data.subset cannot "
            "choose others. Remove those keys, or set data.path to the data set's folder."
        )
    return files


def _is_hub_name(path: str) -> bool:
    """A name whose owner is a folder here is taken for a mistyped path, unless it is in the Hub's cache."""
    match = NAME.fullmatch(path)
    if not (match and match["owner"]) or Path(path).exists() or path.lower().endswith(SUFFIXES):
        return False
    cached = Path(constants.HF_HUB_CACHE, f"datasets--{match['repository'].replace('/', '--')}")
    return bool(match["revision"]) or cached.exists() or not Path(match["owner"]).exists()


def _download(config: DataConfig) -> Found:
    """Only the card and the split's files are downloaded, and those that are in the Hub's cache are not."""
    name, _, revision = str(config.path).partition("@")

    def snapshot(revision: str | None, names: list[str]) -> Path:
        patterns = list(map(glob.escape, names))
        try:
            return Path(
                snapshot_download(name, repo_type="dataset", revision=revision, allow_patterns=patterns)
            )
        except Exception as error:  # The network and the disk can fail in many ways.
            raise _refusal(str(config.path), error) from error

    folder = snapshot(revision or None, [CARD])
    commit, card = folder.name, Card(folder, config.subset)
    try:
        listed = list_repo_files(name, repo_type="dataset", revision=commit)
    except Exception as error:  # Without a network, the cache's files are all that there is.
        if not folder.is_dir():
            raise _refusal(str(config.path), error) from error
        if not isinstance(error, errors.OfflineModeIsEnabled):
            warn_once(f"Using the cached files of {name}. Hugging Face gave {summary(error)}.")
        listed = _names_below(folder)
    names = files_of_split(listed, card, config)
    if not all((folder / each).is_file() for each in names):
        snapshot(commit, names)
    return Found([folder / each for each in names], card.class_names, f"{name}@{commit}")


def _refusal(path: str, error: Exception) -> UserError:
    name = path.partition("@")[0]
    if isinstance(error, errors.GatedRepoError):
        return UserError(
            f"{name} is gated. Ask for access at https://huggingface.co/datasets/{name}, and run `hf auth "
            "login`."
        )
    return UserError(
        f"data.path is {path}, which does not exist here (the working folder is {Path.cwd()}), and cannot be "
        f"had from Hugging Face. {summary(error)}.\n"
        f"Correct the path or the name. On a machine with a network, `hf download {name} --repo-type "
        "dataset` puts the data set into the Hub's cache."
    )
