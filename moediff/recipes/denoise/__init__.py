"""Training all weights of a network: `denoise`, and its presets `pretrain`, `pixart` and `pixel`."""
