"""The frozen models that turn images into latents and captions into features."""
