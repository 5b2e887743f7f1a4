"""Conditional adapters outside training: their encoders, their files, and pictures made with them."""
