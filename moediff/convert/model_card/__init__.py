"""The README.md of an export: what it is, how it was trained and how to load it."""
