"""Conditional LoRA (Stracke et al.): picture → encoder → mapper → a scale and a shift inside each LoRA."""
