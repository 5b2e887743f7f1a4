"""Which parquet files make up a split, in a folder that is laid out as on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from fsspec.utils import glob_translate
from huggingface_hub.repocard import metadata_load

from moediff.config.loading import as_override
from moediff.data.config import DataConfig
from moediff.data.files.splits import SPLIT_WORDS, split_in
from moediff.data.workers import warn_once
from moediff.errors import UserError, either, explain_os_errors, summary

CARD = "README.md"
SUFFIXES = (".parquet", ".parq", ".pq")
NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\b")


class Card:
    """What a data set's README.md says of the chosen subset. A folder need not have one."""

    def __init__(self, folder: Path, subset: str | None) -> None:
        self.file, self.subset = folder / CARD, subset
        self.patterns: dict[str, list[str]] = {}  # The paths of each split's files, with wildcards.
        self.class_names: dict[str, list[str]] = {}  # By column.
        try:
            with explain_os_errors(f"read {self.file}"):
                values = metadata_load(self.file) if self.file.is_file() else None
            if values:
                self._read_subset(values.get("configs") or [])
                self._read_features(values.get("dataset_info") or [])
        except UserError:
            raise
        except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise UserError(
                f"The header of {self.file} is not that of a data set card ({summary(error)}). "
                "Correct it, or set data.path to the folder of the parquet files."
            ) from error

    def _read_subset(self, configs: list[dict[str, Any]]) -> None:
        by_name = {str(each["config_name"]): each for each in configs if isinstance(each, dict)}
        if not by_name:
            return
        defaults = [name for name, each in by_name.items() if each.get("default") or name == "default"]
        self.subset = self.subset or next(iter(defaults if len(by_name) > 1 else by_name), None)
        if self.subset not in by_name:
            wanted = f"no subset {self.subset}" if self.subset else "no default subset"
            raise UserError(f"{self.file} has {wanted}. Set data.subset to {either(list(by_name)[:20])}.")
        chosen = by_name[self.subset]
        folder = f"{chosen['data_dir']}/" if chosen.get("data_dir") else ""
        for entry in _as_list(chosen.get("data_files", "**")):
            # Files with no split are sorted into splits by their names.
            split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("", entry)
            self.patterns.setdefault(str(split), []).extend(
                folder + path.removeprefix("./") for path in _as_list(paths)
            )

    def _read_features(self, infos: Any) -> None:
        for info in _as_list(infos):
            if str(info.get("config_name", "default")) == (self.subset or "default"):
                for feature in info.get("features", []):
                    kind = feature.get("dtype")
                    if isinstance(kind, dict) and (names := kind.get("class_label", {}).get("names")):
                        ordered = (
                            [names[n] for n in sorted(names, key=int)] if isinstance(names, dict) else names
                        )
                        self.class_names[feature["name"]] = list(map(str, ordered))


def files_of_split(names: Sequence[str], card: Card, config: DataConfig) -> list[str]:
    """`names` are the paths of all files below the data set's folder."""
    names = sorted(name for name in names if name.lower().endswith(SUFFIXES))
    if not names:
        raise UserError(
            f"{config.path} has no .parquet files. Check data.path and data.kind. For a data set on the Hub "
            "in another format, add @refs/convert/parquet to its name."
        )
    splits = _splits(names, card, config)
    by_word = {SPLIT_WORDS.get(name.lower(), name): name for name in splits}
    wanted = config.split or "train"
    split = wanted if wanted in splits else by_word.get(SPLIT_WORDS.get(wanted.lower(), wanted))
    if split is None and wanted == "train" and len(splits) == 1 and not split_in(only := min(splits)):
        split = only
    if split is None:
        named = [name for name in splits if name]
        cure = f"Set data.split to {either(named)}." if named else "It has no splits, so remove data.split."
        raise UserError(f"{config.path} has no split {wanted}. {cure}")
    if not splits[split]:
        raise UserError(
            f"{config.path} has none of the parquet files that {CARD} gives for the split {split}: "
            f"{', '.join(card.patterns[split])}. Download them, or set data.split to another."
        )
    if split and (unsorted := splits.get("")):
        warn_once(
            f"Skipped {len(unsorted):,} file(s) in {config.path}, such as {unsorted[0]}. They name no split."
        )
    return splits[split]


def warn_of_missing(files: Sequence[Path]) -> None:
    """The Hub numbers a split's files. People do download only some, so a gap is no error."""
    found: dict[tuple[Path, str, int], set[int]] = {}
    for file in files:
        if match := NUMBERED.match(file.name):
            found.setdefault((file.parent, match["stem"], int(match["count"])), set()).add(
                int(match["number"])
            )
    for (folder, stem, count), numbers in found.items():
        if len(numbers) < count:
            example = folder / f"{stem}-{min(set(range(count)) - numbers):05d}-of-{count:05d}"
            warn_once(
                f"Only {len(numbers):,} of {count:,} parquet files are read. {example} is not among them."
            )


def _splits(names: list[str], card: Card, config: DataConfig) -> dict[str, list[str]]:
    """The files of each split. Those that belong to none are under the empty name."""

    def matching(patterns: list[str]) -> list[str]:
        wanted = re.compile("|".join(map(glob_translate, patterns)))
        return [name for name in names if wanted.match(name)]

    if card.patterns and "" not in card.patterns:
        return {split: matching(patterns) for split, patterns in card.patterns.items()}
    chosen = matching(card.patterns[""]) if card.patterns else names
    if config.subset and not card.patterns:
        chosen = [name for name in names if name.startswith(f"{config.subset}/")]
    if not chosen:
        folders = sorted({name.partition("/")[0] for name in names if "/" in name})
        cure = f"Set data.subset to {either(folders[:20])}." if folders else "Remove data.subset."
        raise UserError(f"{config.path} has no parquet files for the subset {card.subset}. {cure}")
    splits: dict[str, list[str]] = {}
    for name in chosen:
        splits.setdefault(_split_of(name), []).append(name)
    if not (card.patterns or config.subset):
        _refuse_several_subsets(splits, config)
    return splits


def _split_of(name: str) -> str:
    folder, _, file = name.rpartition("/")
    stem = match["stem"] if (match := NUMBERED.match(file)) else ""
    return split_in(folder) or (stem if re.fullmatch(r"\w+", stem) else split_in(file) or "")


def _refuse_several_subsets(splits: dict[str, list[str]], config: DataConfig) -> None:
    """Without a card, `small/train-…` beside `large/train-…` may be alternatives or parts of a whole."""
    folders = sorted({name.partition("/")[0] for name in splits.get("train", ()) if "/" in name})
    if len(folders) > 1 and not any(map(split_in, folders)):
        pattern = as_override("data.path", f"{config.path}/**/*train*")
        raise UserError(
            f"{config.path} has a training split in more than one folder. "
            f"Set data.subset to {either(folders[:20])}, or read all with {pattern}."
        )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
