"""The configs and checkpoints of the ProMoE, DiffMoE and DiT repositories."""
