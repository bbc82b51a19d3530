"""The Python package on the virtual GPU. Run it alone: this folder's `torch` hides the real one."""

import numpy as np
import pytest
import torch

import longshore
from longshore import kv


@pytest.mark.parametrize("device", [0, 1])
def test_rocm_tensors_and_streams_are_accepted(device):
    rows = np.arange(96, dtype=np.uint8).reshape(3, 32)
    host, cache = torch.Tensor(rows), torch.Tensor(np.zeros_like(rows), device)
    slots = torch.Tensor(np.array([2, 0, 1]), device)
    assert [longshore.memory_kind(array) for array in (host, cache, rows)] == ["pinned", "device", "host"]

    kv.copy_rows(cache, slots, host, np.arange(3), stream=torch.cuda.Stream(device)).synchronize()
    assert cache.numpy().tolist() == rows[[1, 2, 0]].tolist()
    kv.copy_rows(host, np.arange(3), cache, np.arange(3)).synchronize()
    assert host.numpy().tolist() == rows[[1, 2, 0]].tolist()
    with pytest.raises(ValueError, match=f"ordinary host memory, which hip:{device} cannot reach"):
        kv.copy_rows(cache, slots, rows, slots)
