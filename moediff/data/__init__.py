"""Data sets: their formats, their cache, and the order in which a run sees them."""
