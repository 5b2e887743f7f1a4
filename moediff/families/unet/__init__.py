"""Unconditional UNets for pixel-space diffusion."""
