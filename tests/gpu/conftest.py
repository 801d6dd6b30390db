"""What a GPU runs. Without one, Triton's kernels run in its interpreter, and the code around them on the CPU."""

import pytest
import torch

from tutelage.backends import BACKENDS
from tutelage.backends.cuda.backend import CudaBackend

pytest.importorskip("triton")


class Interpreted(CudaBackend):
    def cache_bytes(self):
        return 2**24


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def on_gpu(device, monkeypatch):
    """Moves a model to the GPU. Without one, it gives the CPU the GPU's backend from then on."""

    def move(model):
        if device == "cpu":
            monkeypatch.setitem(BACKENDS, "cpu", Interpreted())
        return model.to(device)

    return move
