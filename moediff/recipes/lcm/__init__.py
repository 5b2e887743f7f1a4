"""Latent consistency distillation."""
