"""Telling the kind of data from its files, for a config that leaves `data.kind` out."""

import fnmatch
import glob
import zipfile
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from moediff.config.section import Section, validate
from moediff.data.config import KINDS, ConditionKind, DataConfig
from moediff.data.files.caption_files import CAPTION_SUFFIXES, KOHYA_FOLDER
from moediff.data.files.img2dataset import describes_shard
from moediff.data.files.index import Index, json_at, pack_json, stored_index, watching
from moediff.data.files.listing import Folder, listed_folder, stem_of
from moediff.data.files.tars import SHARD_NAME
from moediff.data.image_formats import image_formats
from moediff.errors import UserError, either, explain_os_errors
from moediff.files import user_path

Findings = dict[str, str]  # For each kind that fits, what speaks for it. That completes "It has …".

# No further folder is looked into after this many files or folders.
ENOUGH_FILES = 20_000
ENOUGH_FOLDERS = 200
# A folder with one of these is of that kind, whatever else it holds.
LANDMARKS = {
    "cache": ("shard-00000.safetensors",),
    "cifar10": ("cifar-10-batches-py", "data_batch_1"),
    "cifar100": ("cifar-100-python",),
    "pixart": ("InternData", "data_info.json", "partition/data_info.json"),
    "tiny_imagenet": ("tiny-imagenet-200", "wnids.txt", "val/val_annotations.txt"),
}
FILE_PATTERNS = {
    "idx": ("*images?idx3-ubyte*",),
    "metadata": ("*.jsonl", "*.csv", "*.tsv"),
    "parquet": ("*.parquet",),
    "webdataset": ("*.tar", "*.tar.*", "*.tgz"),
}


class _WithData(Section):
    data: DataConfig


def with_found_kind(config: DataConfig, condition: ConditionKind) -> tuple[DataConfig, str]:
    """`config` with the kind that `auto` stands for, and what speaks for that kind."""
    if config.kind != "auto":
        return config, ""
    path = user_path(str(config.path))
    found = _without_doubtful(kinds_at(path), config, condition)
    if len(found) > 1:
        readings = "\n".join(f"  data.kind={kind}, since it has {reason}" for kind, reason in found.items())
        raise UserError(f"{path} can be read in {len(found)} ways. Choose one:\n{readings}")
    if not found:
        if not path.exists():
            raise UserError(
                f"data.path is {path}, which does not exist (the working folder is {Path.cwd()}). "
                "For a data set on the Hugging Face Hub, set data.kind=parquet."
            )
        kinds = [name for name, kind in KINDS.items() if kind.source and kind.needs_path]
        raise UserError(
            f"{path} has no data that moediff knows. Check data.path, or set data.kind to {either(kinds)}."
        )
    ((kind, reason),) = found.items()
    try:
        return validate(
            _WithData, {"data": config.model_dump(exclude_unset=True) | {"kind": kind}}
        ).data, reason
    except UserError as error:
        raise UserError(f"{path} is read as data.kind={kind}, since it has {reason}.\n{error}") from None


def is_of_another_kind(path: str, kind: str) -> bool:
    """Whether the files at `path` are of some kind, and certainly not of this one."""
    found = set(kinds_at(user_path(path)))
    if "folder" in found:
        found.add("captioned_folder")  # It reads images without captions too.
    if "cache" in found:
        found.add("captioned_cache")
    return bool(found) and kind not in found


def kinds_at(path: Path) -> Findings:
    with explain_os_errors(f"read data.path {path}"):
        if not path.is_dir():
            return _kinds_of_file(path)
        for kind, names in LANDMARKS.items():
            for name in names:
                if (path / name).exists():
                    return {kind: name}
        if all((path / name).is_file() for name in ("train", "meta")):
            return {"cifar100": "the files train and meta"}
        return json_at(stored_index("kinds", [path], lambda: _survey(path)), "kinds")


def _kinds_of_file(path: Path) -> Findings:
    if not (path.exists() or glob.has_magic(path.name) or "{" in path.name):
        return {}
    if path.suffix.lower() == ".zip" and path.exists():
        return json_at(stored_index("kinds", [path], lambda: _survey_zip(path)), "kinds")
    return {
        kind: f"a name like {pattern}"
        for kind, patterns in FILE_PATTERNS.items()
        for pattern in patterns
        if fnmatch.fnmatch(path.name.lower(), pattern)
    }


def _survey_zip(path: Path) -> Index:
    is_latents = False
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # The source reports damage.
        is_latents = any(name.endswith(".npy") for name in archive.namelist())
    kind, noun = ("npy", "latents") if is_latents else ("folder", "images")
    return {"kinds": pack_json({kind: f"{noun} in a zip archive"})}


def _survey(root: Path) -> Index:
    found: Findings = {}
    waiting, seen, files = deque([(root, "")]), list[Path](), 0
    while waiting and files < ENOUGH_FILES and len(seen) < ENOUGH_FOLDERS:
        folder = listed_folder(*waiting.popleft())
        seen.append(folder.path)
        files += len(folder.files) if folder.prefix else 0
        found = dict(_signs_in(folder)) | found
        names = sorted(folder.subfolders, key=lambda name: name != "train")  # It may hold the metadata.
        waiting.extend((folder.path / name, f"{folder.prefix}{name}/") for name in names)
    return {"kinds": pack_json(dict(sorted(found.items())))} | watching(seen)


def _signs_in(folder: Folder) -> Iterator[tuple[str, str]]:
    def ending_in(*suffixes: str) -> list[str]:
        return [name for name in folder.files if name.lower().endswith(suffixes)]

    prefix, is_top = folder.prefix, not folder.prefix
    tars = [name for name in folder.files if is_top and SHARD_NAME.search(name)]
    shards = {*map(stem_of, tars), *folder.subfolders}
    lists = [name for name in folder.files if name.lower() in ("metadata.jsonl", "metadata.csv")]
    is_fast_dit = folder.path.name.endswith("features")
    files = {
        "webdataset": tars,
        "parquet": [name for name in ending_in(".parquet") if not describes_shard(name, shards)],
        "metadata": lists if prefix in ("", "train/") else [],
        "idx": fnmatch.filter(folder.files, FILE_PATTERNS["idx"][0]) if is_top else [],
        "npy": ending_in(".npy") if is_fast_dit or _is_below_dataset_json(folder) else [],
        "npz": [] if is_top else ending_in(".npz"),
        "folder": (images := ending_in(*image_formats().suffixes)),
    }
    stems = set(map(stem_of, images))
    files["captioned_folder"] = [name for name in ending_in(*CAPTION_SUFFIXES) if stem_of(name) in stems]
    if images and not is_top and folder.path.with_name(f"{folder.path.name}_stats.json").exists():
        yield "captioned_folder", f"img2dataset's {prefix[:-1]}_stats.json"
    if images and not is_top and KOHYA_FOLDER.fullmatch(folder.path.name):
        yield "captioned_folder", f"a folder named as kohya's, {prefix}"
    yield from ((kind, prefix + names[0]) for kind, names in files.items() if names)


def _is_below_dataset_json(folder: Folder) -> bool:
    return any((path / "dataset.json").is_file() for path in (folder.path, folder.path.parent))


def _without_doubtful(found: Findings, config: DataConfig, condition: ConditionKind) -> Findings:
    """Leave out the kinds that the model rules out, and `folder` if its images belong to another kind."""
    found = dict(found)
    if images := found.get("folder"):
        is_described = found.keys() & {"metadata", "parquet", "webdataset"}
        if (
            condition == "text"
            and not is_described
            and (config.prompt is not None or config.caption_from_name)
        ):
            found.setdefault("captioned_folder", images)
        if condition == "none":
            found.pop("captioned_folder", None)  # Both would give the same images.
        # Images beside a card or a list are no class folders, and a table may name them.
        if "/" not in images and is_described:
            del found["folder"]
    suitable = {kind: reason for kind, reason in found.items() if condition != "text" or KINDS[kind].captions}
    return suitable or found
