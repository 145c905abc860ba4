"""These tests are meant for a GPU. Without one they run under Triton's interpreter, so that they cannot rot."""

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    pytest.importorskip("triton")
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def skip_what_needs_a_gpu(request, device):
    if device == "cpu" and request.node.get_closest_marker("gpu"):
        pytest.skip("there is no GPU")
