"""The Python package on the virtual GPU. Run it alone: this folder's `torch` hides the real one."""

import numpy as np
import pytest
import torch
from interrupts import check_that_ctrl_c_ends_every_wait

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


def test_a_torch_with_no_dlpack_table_is_watched_too():
    cache = torch.Tensor(np.zeros((4, 8), np.uint8), 0)
    with kv.HostPool([cache], slots=4) as pool:
        pool.save([0], [0])
        cache.resize_(2)
        with pytest.raises(ValueError, match="its shape, strides or type changed"):
            pool.save([3], [0])


def test_ctrl_c_ends_every_wait():
    check_that_ctrl_c_ends_every_wait(torch)
