"""The first release's name for the `data` section of a text-to-image run."""

from moediff.data.config import DataConfig as TextDataConfig

__all__ = ["TextDataConfig"]
