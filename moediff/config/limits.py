"""Upper limits for users' numbers, far above real use, so that a typo cannot hang or fill the memory."""

from typing import Annotated

from pydantic import Field

MAX_INTEGER = 2**128  # For any key. A seed may be as long as numpy's own.
MAX_BATCH = 2**20
MAX_CLASSES = 10**6  # In data whose labels are numbers.
MAX_DEPTH = 1000
MAX_EXPERTS = 2**14
MAX_WIDTH = 2**18
MAX_IMAGE_SIDE = 8192  # In pixels.
MAX_TOKENS = 2**18  # In one sample.
MAX_TENSORS = 50_000  # In a network that a config.json describes.

BatchSize = Annotated[int, Field(gt=0, le=MAX_BATCH)]
Depth = Annotated[int, Field(gt=0, le=MAX_DEPTH)]
ExpertCount = Annotated[int, Field(gt=0, le=MAX_EXPERTS)]
Width = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
Side = Annotated[int, Field(gt=0, le=4096)]
ImageSide = Annotated[int, Field(gt=0, le=MAX_IMAGE_SIDE)]
Workers = Annotated[int, Field(ge=0, le=512)]
