"""Logging, metrics, validation, profiling and diagnosis during training."""
