"""Conditional LoRA: adapters that make a frozen base follow images."""
