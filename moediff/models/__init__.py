"""The networks, and helpers that work on any torch model."""
