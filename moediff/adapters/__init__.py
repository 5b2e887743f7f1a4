"""Plain and conditional LoRA."""
