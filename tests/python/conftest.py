import os
import signal

import numpy as np
import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU that torch can use")
    # A script's background jobs start with SIGINT ignored, and Python and its children would leave it so.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("LONGSHORE_TEST_GPUS"):
            pytest.fail("torch finds no GPU")
        pytest.skip("it needs a GPU that torch can use")


class Place:
    """Where a test's arrays live. It makes them from numpy arrays, and brings them back."""

    def __init__(self, name):
        self.name = name

    def __call__(self, array):
        if self.name == "numpy":
            return array.copy()
        return torch.from_numpy(array.copy()).to(self.name)

    def host(self, array):
        """On the host, where this place's device can reach it."""
        return torch.from_numpy(array.copy()).pin_memory() if self.name == "cuda" else self(array)

    def fetch(self, array):
        if self.name == "cuda":
            torch.cuda.synchronize()
        return array.cpu().numpy() if isinstance(array, torch.Tensor) else array


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    return Place(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(params=["kernel", pytest.param("copy_engine", marks=pytest.mark.gpu)])
def carrier(request, monkeypatch):
    monkeypatch.setenv("LONGSHORE_CARRIER", request.param)
    return request.param
