"""Import paths of the first release, kept for scripts that check how a list of captions is read."""
