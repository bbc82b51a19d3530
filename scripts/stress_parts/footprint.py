"""What the process holds."""

import ctypes
import gc
import os
from pathlib import Path

import numpy as np
import torch

from .device import ON_GPU


def _statm(field: int) -> int:
    return int(Path("/proc/self/statm").read_text().split()[field]) * os.sysconf("SC_PAGE_SIZE")


def address_space_bytes() -> int:
    return _statm(0)


def footprint(pool_bytes: int) -> np.ndarray:
    """Host MiB beside the pools, GPU MiB and file descriptors, once the allocators have given back what they can."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    on_gpu = 0
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        on_gpu = total - free
    return np.array([(_statm(1) - pool_bytes) >> 20, on_gpu >> 20, len(os.listdir("/proc/self/fd"))])
