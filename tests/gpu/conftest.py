import os

import pytest
import torch


@pytest.fixture(autouse=True)
def device():
    """`TRL_ADPO_TEST_DEVICE=cpu` runs these tests without a GPU, which shows only that the tests themselves work."""
    device = torch.device(os.environ.get("TRL_ADPO_TEST_DEVICE", "cuda"))
    if device.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("It needs a CUDA GPU.")
    return device
