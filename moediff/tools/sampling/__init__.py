"""`moediff sample`."""
