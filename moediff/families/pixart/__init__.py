"""PixArt (Chen et al.), as diffusers' own class."""
