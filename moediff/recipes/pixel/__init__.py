"""Unconditional training of a UNet on pixels, with DDPM or EDM."""
