"""Reading captions and metadata files, in the encodings that editors and scripts save them in."""

import json
import unicodedata
from pathlib import Path
from typing import Any

from moediff.errors import UserError, explain_os_errors
from moediff.files import decode_text

MAX_CAPTION_CHARACTERS = 2**16
MAX_CAPTION_BYTES = 2**20
MAX_LIST_BYTES = 2**34


def read_text(path: Path, max_bytes: int = MAX_LIST_BYTES) -> str:
    return as_text(read_bytes(path, max_bytes), path)


def read_bytes(path: Path, max_bytes: int) -> bytes:
    with explain_os_errors(f"read {path}"):
        if path.stat().st_size > max_bytes:
            raise UserError(f"{path} is larger than {max_bytes >> 20:,} MiB, the limit for such a file.")
        return path.read_bytes()


def as_text(raw: bytes, path: Path) -> str:
    """Decode UTF-8 with or without a BOM, or UTF-16 with one. Line endings become line feeds."""
    text = decode_text(raw, path)
    if "\0" in text:  # As in UTF-16 without a BOM.
        raise UserError(f"{path} is not UTF-8 text: it holds NUL bytes. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, file: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text, strict=False)  # Scripts leave tabs in captions.
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{file}, {place}, is not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError):
        raise UserError(f"{file} is not valid JSON: it is nested too deeply, or has a huge number.") from None


def clean_caption(value: object, origin: object) -> str:
    """The caption without surrounding white space. Its case is kept, and JSON's null is an empty caption."""
    if not isinstance(value, str | None):
        raise UserError(f"{origin}: a caption should be text, but is {str(value)[:40]}. Put it in quotes.")
    if len(value or "") > MAX_CAPTION_CHARACTERS:
        raise UserError(f"{origin}: a caption may have {MAX_CAPTION_CHARACTERS:,} characters. Shorten it.")
    # Scraped captions may end in half of a surrogate pair, which tokenizers refuse.
    text = (value or "").encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return unicodedata.normalize("NFC", text).strip()
