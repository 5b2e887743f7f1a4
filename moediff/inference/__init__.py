"""Stored models, `load_model`, sampling and the pipeline."""
