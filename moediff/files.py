"""Finding the files that ship with moediff, reading users' text, and writing files atomically."""

import codecs
import json
import os
import secrets
import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from moediff.errors import UserError, explain_os_errors, summary

MAX_SETTINGS_BYTES = 2**20
MAX_NESTING = 32
STRAY_NAMES = (
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "lost+found",
    "$RECYCLE.BIN",
    "System Volume Information",
    "Thumbs.db",
    "desktop.ini",
)


def user_path(text: str | os.PathLike[str]) -> Path:
    """Expand `~` as a shell does. `Path.expanduser` would raise on an unknown user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def located(name: str) -> str:
    """The absolute path if `name` exists on disk, and otherwise `name`, as a Hugging Face repository."""
    return str(user_path(name).resolve()) if user_path(name).exists() else name


def require_utf8(path: Path) -> None:
    """Refuse a path that is not UTF-8, because safetensors passes it to torch as text."""
    spelt = os.fsencode(path.resolve()).decode(errors="backslashreplace")
    if spelt != str(path.resolve()):
        raise UserError(f"The path {spelt} is not UTF-8, as that of a checkpoint must be. Rename the folder.")


def is_stray(name: str) -> bool:
    """Whether this is a hidden or system file, such as an operating system or an editor leaves behind."""
    return name.startswith(".") or name in STRAY_NAMES


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def bundled_folder(name: str) -> Path:
    """Find `configs`, `ds_configs` or `csrc`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "bundled" / name
    return installed if installed.is_dir() else package.parent / name


def find_settings_file(name: str, folder: str, suffix: str) -> Path:
    """The file at `name`, or else the bundled file of that name."""
    path = user_path(name)
    with explain_os_errors(f"read {name}"):
        if path.exists() and not path.is_dir():
            return path
    bundled = {file.stem: file for file in sorted(bundled_folder(folder).glob(f"*{suffix}"))}
    if name.removesuffix(suffix) in bundled:
        return bundled[name.removesuffix(suffix)]
    raise UserError(f"There is no file {name}. Give a path, or a bundled name: {', '.join(bundled)}.")


def read_settings_text(path: Path) -> str:
    """Read a file as editors save it: UTF-8 with or without a BOM, or UTF-16 with one."""
    with explain_os_errors(f"read {path}"), path.open("rb") as file:
        raw = file.read(MAX_SETTINGS_BYTES + 1)
    if len(raw) > MAX_SETTINGS_BYTES:
        raise UserError(f"{path} is larger than 1 MiB, the limit for a settings file.")
    return decode_text(raw, path)


def decode_text(raw: bytes, path: Path) -> str:
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_settings_text(path))
    except UserError:
        raise
    except (ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}. {summary(error)}.") from error
    if not isinstance(content, dict):
        raise UserError(f"Cannot read {path}. It should hold one JSON object.")
    check_nesting(content, path)
    return content


def check_nesting(values: Any, origin: object, depth: int = 0) -> None:
    if isinstance(values, dict | list):
        if depth == MAX_NESTING:
            raise too_deep(origin)
        for value in values.values() if isinstance(values, dict) else values:
            check_nesting(value, origin, depth + 1)


def too_deep(origin: object) -> UserError:
    return UserError(f"{origin} is nested more than {MAX_NESTING} levels deep, which is the limit.")


def flush_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once it is completely written."""
    # The number is random, because processes in two containers often have the same id.
    draft = path.with_name(f".{secrets.randbelow(10**7)}.{path.name}")
    try:
        with explain_os_errors(f"write {path}"):
            yield draft
            flush_to_disk(draft)
            draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n")


def json_checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def prepare_out_file(path: Path, *suffixes: str) -> None:
    """Refuse a bad `--out` before the work, and without touching an earlier result."""
    with explain_os_errors(f"write {path}"):
        if path.suffix.lower() not in suffixes or path.is_dir():
            raise UserError(f"--out must be a file that ends in {suffixes[0]}, which {path} is not.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
