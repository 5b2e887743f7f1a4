"""Conditional LoRA (Stracke et al.): image → encoder → mapper → a scale and a shift inside each LoRA."""
