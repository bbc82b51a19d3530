"""Hooks on what a pool's `__init__` calls for its memory, and for the kernels and staging that our pools skip."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from longshore import pinned_zeros
from longshore.integrations.sglang import _sglang
from longshore.integrations.sglang._codec import Coding

# Where SGLang's saves go through staging memory, it keeps them on one stream. Ours share such memory too.
STAGED_LAYOUTS = ("page_first", "page_unified")


@dataclass
class Build:
    """One run of a pool's `__init__`."""

    pool: Any
    device: Any = None
    """Where the cache is, if the pool is to be ours."""
    has_memory: bool = True
    """False if the slots will lie in memory that the pool knows nothing of."""
    payers: int = 1
    """The ranks whose budgets pay for that memory together."""
    coding: Coding | None = None
    coded_bytes: int | None = None
    """The most that a coded pool takes, once its size is settled."""
    agreed_size: int | None = None
    """What the pipeline's stages have settled on."""
    is_altered: bool = False
    """Whether the pool lacks something that SGLang's own transfers may need."""
    buffers: list[Any] = field(default_factory=list)
    pinning_seconds: float = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        token = under_way.set(self)
        try:
            yield
        finally:
            under_way.reset(token)


under_way: ContextVar[Build | None] = ContextVar("longshore_build", default=None)


def _alter_ours() -> Build | None:
    build = under_way.get()
    if build is None or build.device is None:
        return None
    build.is_altered = True
    return build


def agree_on_size(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    """It is a collective, so a stage that builds a pool again must not repeat it."""
    if (build := under_way.get()) is None:
        return original(*args, **kwargs)
    if build.agreed_size is None:
        build.agreed_size = original(*args, **kwargs)
    return build.agreed_size


def book_memory(original: Callable[..., Any], mapping_lengths: Iterable[int] = (), *args: Any, **kwargs: Any) -> Any:
    """SGLang has divided the machine's memory by its ranks, and counts plain rows."""
    if build := under_way.get():
        lengths = mapping_lengths if build.coded_bytes is None else [build.coded_bytes]
        mapping_lengths = [-(-length // build.payers) for length in lengths]
    return original(mapping_lengths, *args, **kwargs)


def allocate(
    original: Callable[..., Any],
    dims: Any,
    dtype: Any,
    device: str,
    pin_memory: bool,
    allocator: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    build, start = _alter_ours(), time.monotonic()
    if build and not build.has_memory:
        buffer = torch.empty(dims, dtype=dtype, device="meta")
        _sglang.adopt(buffer)
    # A storage back end's memory, hugetlb pages and ROCm's GTT are the operator's choices, and stay.
    elif build and pin_memory and not _sglang.is_storage_allocator(allocator) and not _sglang.memory_choice():
        buffer = pinned_zeros(dims, torch.empty(0, dtype=dtype, device=build.device))
        _sglang.adopt(buffer)
    else:
        buffer = original(dims, dtype, device, pin_memory, allocator, *args, **kwargs)
    if build:
        build.buffers.append(buffer)
        build.pinning_seconds += time.monotonic() - start
    return buffer


def compile_kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return False if _alter_ours() else original(*args, **kwargs)


def compile_staged_kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """An MXFP8 pool refuses to be built without it."""
    return True if _alter_ours() else original(*args, **kwargs)


def take_staging(original: Callable[..., None], pool: Any, *args: Any, **kwargs: Any) -> None:
    if _alter_ours():
        pool.staging_page_capacity, pool.can_use_write_back_jit = 0, pool.layout in STAGED_LAYOUTS
    else:
        original(pool, *args, **kwargs)


def prepare_staging(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SGLang prepares staging before it builds any pool. One that stays its own gets it when it is built."""
    return original(*args, **kwargs) if under_way.get() or _sglang.unhooked() else None
