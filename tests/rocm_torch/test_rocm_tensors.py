"""The Python package on the virtual GPU. Run it alone: this folder's `torch` hides the real one."""

import ctypes

import numpy as np
import pytest
import torch
from interrupts import check_that_ctrl_c_ends_every_wait

import longshore
from longshore import jagged, kv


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


def test_a_whole_deduplicated_lookup():
    ids, table = np.arange(300) % 7 * 3, np.arange(160, dtype=np.float32).reshape(20, 8)
    arrays = np.array([0, 0, 20]), np.array([0, 2, 2]), np.int32([0, 5, 9, 40, 300]), ids
    _, _, unique, reverse = jagged.unique_indices(*(torch.Tensor(array, 0) for array in arrays), batch_sizes=[3, 1])
    rows = torch.Tensor(table[unique.numpy()], 0)
    each = jagged.expand(rows, reverse)
    assert np.array_equal(each.numpy(), table[ids])
    assert np.array_equal(
        jagged.sum_rows(each, reverse, 7).numpy(), (table * np.bincount(ids, minlength=20)[:, None])[::3]
    )

    jagged.expand(rows, torch.Tensor(np.array([7]), 0)).numpy()
    with pytest.raises(IndexError, match="in an earlier call on hip:0, entry 0 was outside the 7 rows"):
        jagged.expand(rows, reverse)


def test_a_workspace_that_neither_the_driver_nor_torch_can_give_is_a_memory_error(monkeypatch):
    tables = [torch.Tensor(np.array(table), 0) for table in ([0, 1 << 40], [0, 1])]
    refuse_sizes_from = ctypes.CDLL(None).vgpu_refuse_sizes_from

    def new_empty(self, shape, dtype=None):
        raise RuntimeError("HIP out of memory")

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    refuse_sizes_from(ctypes.c_uint64(1 << 20))
    try:
        with pytest.raises(MemoryError, match="no room for the workspace: HIP out of memory"):
            jagged.Deduplicator(*tables, max_ids=1_000_000)
    finally:
        refuse_sizes_from(ctypes.c_uint64(2**64 - 1))


def test_a_torch_with_no_dlpack_table_is_watched_too():
    cache = torch.Tensor(np.zeros((4, 8), np.uint8), 0)
    with kv.HostPool([cache], slots=4) as pool:
        pool.save([0], [0])
        cache.resize_(2)
        with pytest.raises(ValueError, match="its shape, strides or type changed"):
            pool.save([3], [0])


def test_ctrl_c_ends_every_wait():
    check_that_ctrl_c_ends_every_wait(torch)
