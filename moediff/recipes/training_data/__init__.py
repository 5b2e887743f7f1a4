"""A run's data as its network takes them, so that each recipe is written once for every kind of network."""
