"""Lets the runtime find the kernel compilers, and the ROCm, that pip installs."""

import sys
from pathlib import Path

from longshore import _native

_FOLDERS = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib", "_rocm_sdk_core/lib")


def offer_installed() -> None:
    # A relative entry is the working folder, from which no library should be loaded.
    for root in filter(Path.is_absolute, map(Path, sys.path)):
        for folder in _FOLDERS:
            _native.add_search_folder(root / folder)
