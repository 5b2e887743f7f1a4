"""The files of a model, in a local folder or on the Hugging Face Hub as `org/name` or `org/name@revision`."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from moediff.errors import UserError, summary
from moediff.files import user_path

logger = logging.getLogger(__name__)

NAME = re.compile(r"(?P<repository>(?P<owner>\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./+-]*))?", re.ASCII)
COMMIT = re.compile(r"[0-9a-f]{40}")
PINNED_NAME = re.compile(rf"[\w./-]+@{COMMIT.pattern}")
TIMEOUT_SECONDS = 10  # A cluster's firewall may drop the request rather than refuse it.
# A mirror that has no listing tells its commit with any file. Every model has one of these.
LANDMARKS = ("model_index.json", "config.json", "transformer/config.json", "adapter_config.json", "README.md")


@dataclass(frozen=True)
class Repository:
    """A folder that has all the files that it ever will: a local one, or a snapshot without a network."""

    folder: Path
    origin: str  # What to record: an absolute path, or `org/name@commit`.

    def fetch(self, *files: str) -> list[str]:
        """Those of `files` that exist. They are in `folder` afterwards."""
        return [file for file in files if (self.folder / file).is_file()]

    def matching(self, pattern: str) -> list[str]:
        """The names of the files that match the glob `pattern`. Nothing is downloaded."""
        return sorted(file.relative_to(self.folder).as_posix() for file in self.folder.glob(pattern))


@dataclass(frozen=True)
class _Remote(Repository):
    listing: frozenset[str] | None  # A mirror of the Hub may serve files and yet have no listing.
    options: Mapping[str, Any] = field(default_factory=dict)

    def fetch(self, *files: str) -> list[str]:
        return [file for file in files if (self.folder / file).is_file() or self._download(file)]

    def matching(self, pattern: str) -> list[str]:
        if self.listing is None:
            return super().matching(pattern)
        depth = pattern.count("/")
        return sorted(
            file for file in self.listing if file.count("/") == depth and fnmatchcase(file, pattern)
        )

    def _download(self, file: str) -> bool:
        from huggingface_hub import errors, hf_hub_download

        if self.listing is not None and file not in self.listing:
            return False
        name, _, commit = self.origin.partition("@")
        try:
            hf_hub_download(name, file, revision=commit, **self.options)
        except errors.GatedRepoError as error:
            raise _refusal(name, error) from error
        except Exception as error:  # The network and the disk can fail in many ways.
            if self.listing is None and isinstance(error, errors.EntryNotFoundError):
                return False
            raise UserError(
                f"Cannot download {file} of {name} from Hugging Face. {summary(error)}.\n"
                "Check the network and the space in HF_HOME, and repeat the command."
            ) from error
        return True


def is_hub_name(source: object) -> bool:
    """Whether `source` names a model on the Hub. A `Path` never does, nor does a name that exists here.

    `runs/typo`, and a name whose first part is a folder here, are taken for mistyped paths unless they have
    a revision or are in the Hub's cache.
    """
    if not (isinstance(source, str) and (match := NAME.fullmatch(source))) or os.path.lexists(source):
        return False
    if match["revision"] or not match["owner"]:
        return bool(match["revision"])
    return not (match["owner"] == "runs/" or Path(match["owner"]).exists()) or _snapshots(source).exists()


def is_pinned_as(source: str | None, recorded: str | None) -> bool:
    """Whether `recorded` is `source`, or the name that a run records for it, which has a commit."""
    if source is None or recorded is None or source == recorded or os.path.lexists(source):
        return source == recorded
    (name, _, revision), (recorded_name, _, commit) = source.partition("@"), recorded.partition("@")
    return name == recorded_name and bool(COMMIT.fullmatch(commit)) and not COMMIT.fullmatch(revision)


def with_revision(source: str | os.PathLike[str], revision: str | None) -> str | Path:
    """For functions that take the revision as an argument of its own."""
    if revision is None:
        return source if isinstance(source, str) else Path(source)
    if os.path.lexists(user_path(source)) or not is_hub_name(named := f"{source}@{revision}"):
        raise UserError(
            f"revision={revision!r} is for a Hugging Face name such as org/name, and {source} is a path or "
            "has a revision already. Leave it out."
        )
    return named


def open_repository(source: str | Path, **options: Any) -> Repository:
    """No file is downloaded yet. `options` are the Hub's `token`, `cache_dir` and `local_files_only`."""
    if not is_hub_name(source):
        return Repository(user_path(source), os.path.realpath(user_path(source)))
    from huggingface_hub import errors, model_info, resolve_revision

    name, _, revision = str(source).partition("@")
    revision, snapshots = revision or "main", _snapshots(name, options.get("cache_dir"))
    try:
        if options.get("local_files_only"):
            raise errors.OfflineModeIsEnabled("local_files_only is set")
        try:
            info = model_info(name, revision=revision, timeout=TIMEOUT_SECONDS, token=options.get("token"))
            # This also notes the commit in the cache, where the name is looked up without a network.
            commit = resolve_revision(name, revision=revision, **options).resolved
            files = [file.rfilename for file in info.siblings or ()] if commit == info.sha else None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except errors.HfHubHTTPError as error:
            commit, files = _commit_of_landmark(name, revision, options, error), None
    except Exception as error:  # The network can fail in many ways.
        return _cached(str(source), name, revision, options.get("cache_dir"), error)
    return _Remote(snapshots / commit, f"{name}@{commit}", frozenset(files) if files else None, options)


def open_encoder_repository(path: str) -> Repository:
    """An encoder is never a run, so whatever is not here is looked for on the Hub, even `t5-small`."""
    is_name = NAME.fullmatch(path) and "@" not in path and not os.path.lexists(path)
    repository = open_repository(f"{path}@main" if is_name else path)
    if not repository.folder.exists() and not isinstance(repository, _Remote):
        raise UserError(f"{path} does not exist.")
    return repository


def _snapshots(name: str, cache: str | Path | None = None) -> Path:
    from huggingface_hub import constants

    return user_path(cache or constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}" / "snapshots"


def _commit_of_landmark(name: str, revision: str, options: Mapping[str, Any], refusal: Exception) -> str:
    from huggingface_hub import errors, hf_hub_download

    for file in LANDMARKS:
        try:
            return (
                Path(hf_hub_download(name, file, revision=revision, **options)).parents[file.count("/")].name
            )
        except errors.EntryNotFoundError:
            continue
    raise refusal


def _cached(
    source: str, name: str, revision: str, cache: str | Path | None, failure: Exception
) -> Repository:
    from huggingface_hub import errors, resolve_revision

    try:
        commit = resolve_revision(name, revision=revision, cache_dir=cache, local_files_only=True).resolved
    except (errors.RevisionResolutionError, errors.HFValidationError):
        raise _refusal(source, failure) from failure
    if not (folder := _snapshots(name, cache) / commit).is_dir():
        raise _refusal(source, failure) from failure
    if commit != revision and not isinstance(failure, errors.OfflineModeIsEnabled):
        logger.warning(
            "Using the cached commit %s of %s. Hugging Face gave %s.", commit, name, summary(failure)
        )
    return Repository(folder, f"{name}@{commit}")


def _refusal(source: str, error: Exception) -> UserError:
    from huggingface_hub import errors

    name, _, revision = source.partition("@")
    missing = f"{source.removesuffix('@main')} does not exist here, and"
    if isinstance(error, errors.GatedRepoError):
        return UserError(
            f"{name} is gated. Ask for access at https://huggingface.co/{name}, and run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return UserError(
            f"{name} has no revision {revision} on Hugging Face. Give a branch, a tag or a commit."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return UserError(
            f"{missing} Hugging Face has no model of that name.\n"
            "Correct the path or the name. For a private model, run `hf auth login`."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return UserError(
            f"{missing} is not in the Hugging Face cache, while downloads are turned off.\n"
            "Correct the path or the name, or unset HF_HUB_OFFLINE."
        )
    return UserError(
        f"{missing} cannot be downloaded from Hugging Face. {summary(error)}.\n"
        "Correct the path or the name, or copy the model's cache from a machine that can download it."
    )
