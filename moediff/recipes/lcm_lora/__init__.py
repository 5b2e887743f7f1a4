"""Consistency distillation into low-rank adapters."""
