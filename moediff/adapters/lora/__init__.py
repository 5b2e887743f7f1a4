"""Low-rank adapters (Hu et al.), with DoRA (Liu et al.) and rsLoRA (Kalajdzievski)."""
