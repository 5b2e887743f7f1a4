"""Other projects' checkpoints as run folders."""
