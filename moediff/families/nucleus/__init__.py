"""Nucleus-Image, a text-to-image transformer of 17B parameters whose experts choose their tokens."""
