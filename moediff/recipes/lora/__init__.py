"""Fine-tuning through low-rank adapters."""
