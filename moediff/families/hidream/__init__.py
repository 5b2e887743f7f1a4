"""HiDream-I1, a text-to-image transformer of 17B parameters whose tokens choose two of four experts."""
