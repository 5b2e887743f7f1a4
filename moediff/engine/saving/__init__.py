"""Checkpoints, snapshots and resuming."""
