"""Our class-conditional DiT, dense or with experts."""
