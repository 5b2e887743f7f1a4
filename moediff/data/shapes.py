"""The shapes of images and latents."""

Shape = tuple[int, int, int]  # channels, height, width
Size = tuple[int, int]  # height, width


def spell_shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
