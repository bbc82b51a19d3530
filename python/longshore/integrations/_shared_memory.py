"""What keeps ranks from sharing a pool. A plug-in asks before its engine sizes one, and starts no GPU by asking."""

import os
from pathlib import Path

import torch

POOL_MEMORY = "LONGSHORE_POOL_MEMORY"

_IS_LIFTED = Path("/sys/module/amdgpu/parameters/no_system_mem_limit")
# amdgpu allows 15/16 of the machine's memory, or a little more in newer kernels. The engine pins some too.
_OUR_PART = 0.9


def is_the_drivers() -> bool:
    """Whether pools are to have the driver's memory, which processes cannot share."""
    return os.environ.get(POOL_MEMORY, "").strip().lower() == "driver"


def rocm_limit() -> int | None:
    """The most that this machine's ranks can pin together, if each is charged for all of a pool that they share."""
    if torch.version.hip is None or (_IS_LIFTED.exists() and _IS_LIFTED.read_text().strip() == "Y"):
        return None
    return int(_OUR_PART * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


def obstacle(pool_bytes: int, ranks: int) -> str | None:
    """Why so many ranks of this machine cannot share such a pool, if they cannot."""
    if is_the_drivers():
        return f"processes cannot share the memory that {POOL_MEMORY}=driver asks for"
    return rocm_obstacle(pool_bytes, ranks)


def rocm_obstacle(pool_bytes: int, ranks: int) -> str | None:
    """Why so many ranks cannot each pin the same memory, if they cannot."""
    if (limit := rocm_limit()) is not None and ranks * pool_bytes > limit:
        return (
            f"ROCm would count its {pool_bytes / 1e9:.1f} GB in full for each of {ranks} ranks, "
            f"against a limit of about {limit / 1e9:.1f} GB"
        )
    return None
