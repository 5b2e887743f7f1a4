"""What the index of a parquet file holds for each row. A later start needs only this, and not pyarrow."""

from enum import IntEnum

import numpy as np


class Place(IntEnum):
    """Where a row's image is."""

    PARQUET = 0
    PACK = 1
    OWN_FILE = 2  # The pack holds its path.


SPAN = [("offset", "<i8"), ("length", "<u4"), ("crc32", "<u4")]
ROW = np.dtype(
    [
        ("number", "<u4"),  # In the file, for messages.
        ("place", "u1"),
        ("image", SPAN),
        ("height", "<i4"),  # 0 if it is not known, as is the width.
        ("width", "<i4"),
        ("captions", SPAN),  # A JSON list in the pack.
        ("caption_count", "<u4"),
        ("label", "<i4"),
    ]
)
