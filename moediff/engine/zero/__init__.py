"""Models under DeepSpeed: sharding, stepping and the EMA of the shards."""
