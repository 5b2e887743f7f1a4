import pytest
import torch


@pytest.fixture
def seeded_with_nan_in_fresh_memory():
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # This also fills `torch.empty` with NaN.
    yield
    torch.use_deterministic_algorithms(False)
