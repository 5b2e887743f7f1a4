"""Public models from Hugging Face. A test that needs one skips where it cannot be had."""

from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download


def require_model(name, *files):
    """Download `files` by name, as a mirror may have no listing, and return their folder."""
    try:
        paths = [hf_hub_download(name, file) for file in files]
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    return Path(paths[0]).parents[files[0].count("/")]
