"""Training and fine-tuning PixArt on captioned images."""
