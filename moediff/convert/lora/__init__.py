"""LoRA files of peft, diffusers and kohya's trainer, in and out."""
