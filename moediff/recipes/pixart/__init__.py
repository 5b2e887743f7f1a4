"""Training and fine-tuning PixArt on captioned pictures."""
