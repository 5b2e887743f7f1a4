"""Conditional adapters outside training: their encoders, their files, and images made with them."""
