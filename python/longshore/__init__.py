"""Moves and prepares data for NVIDIA and AMD GPUs.

Arrays are torch tensors or numpy arrays. Importing needs neither, and starts no GPU.
"""

from longshore import _compilers, jagged, kv
from longshore._memory import pinned_zeros
from longshore._native import Kernel, Sampler, __version__, memory_kind

__all__ = ["Kernel", "Sampler", "__version__", "jagged", "kv", "memory_kind", "pinned_zeros"]

_compilers.offer_installed()
