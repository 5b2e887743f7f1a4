"""The files of the cache that `moediff cache` writes. docs/2-train/data.md describes the format."""
