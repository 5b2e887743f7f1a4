"""The first release's import path of `list_metadata`."""

from moediff.data.formats.metadata import list_metadata

__all__ = ["list_metadata"]
