"""Hooks on the life of SGLang's host pools: taking one over as it is built, and letting it go."""

import gc
import inspect
import logging
import time
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any

import torch

from longshore import kv
from longshore.integrations.sglang import _layouts, _own_bytes, _sglang, _sharing
from longshore.integrations.sglang._build import STAGED_LAYOUTS, Build, under_way
from longshore.integrations.sglang._carrier import Carrier
from longshore.integrations.sglang._lane import Lane
from longshore.integrations.sglang._refusals import cache_device, refusal
from longshore.integrations.sglang._rows import Description

_log = logging.getLogger(__package__)


def build_pool(original: Callable[..., None], pool: Any, *args: Any, **kwargs: Any) -> None:
    """Runs a pool's `__init__`, and takes the pool over if we can."""
    if (outer := under_way.get()) and outer.pool is pool:
        original(pool, *args, **kwargs)  # It is a base class's.
        return
    call = inspect.signature(original).bind(pool, *args, **kwargs)
    call.apply_defaults()
    if unhooked := _sglang.unhooked():
        _log.error("LONGSHORE IS OFF, though LONGSHORE_SGLANG is set: SGLang did not hook %s", ", ".join(unhooked))
    elif reason := _refusal(type(pool), call):
        _log.warning("Longshore leaves %s to SGLang: %s", type(pool).__name__, reason)
    else:
        _build_ours(original, pool, call)
        return
    with Build(pool).running():
        original(pool, *args, **kwargs)
    pool.longshore_carrier = None


def _refusal(cls: type, call: inspect.BoundArguments) -> str | None:
    try:
        return refusal(cls, call.arguments)
    except Exception as cause:
        return f"its arguments are not as expected: {cause!r}"


def _build_ours(original: Callable[..., None], pool: Any, call: inspect.BoundArguments) -> None:
    """The probes see only names. If the pool proves to be otherwise than we think, it becomes SGLang's after all."""
    share = _sharing.claim(pool, call.arguments)
    own, load_quota = _own_bytes.plan(type(pool), call.arguments, share), _sglang.load_block_quota()
    build = Build(pool, cache_device(type(pool), call.arguments), has_memory=not (own and own.has_own_memory))
    build.payers, build.coding = share.growth if share else 1, own.coding if own else None
    context, is_built, pin_memory = copy_context(), False, call.arguments["pin_memory"]
    try:
        call.arguments["pin_memory"] = pin_memory and build.has_memory
        with build.running():
            original(*call.args, **call.kwargs)
        is_built, pool.pin_memory = True, pin_memory  # A sidecar may take its own from here.
        _take_over(pool, build, own, load_quota)
        return
    except Exception as cause:
        # The other ranks count on a shared pool, and on the size of a coded one.
        if share or build.coding or isinstance(cause, MemoryError) or not (is_built or build.is_altered):
            raise
        reason = repr(cause)
    _check_settings()
    if build.is_altered:
        _undo(build, context)
        call.arguments["pin_memory"] = pin_memory
        with Build(pool, agreed_size=build.agreed_size).running():
            original(*call.args, **call.kwargs)
    pool.longshore_carrier = None
    _log.error("Longshore leaves %s to SGLang: taking it over failed with %s", type(pool).__name__, reason)


def _check_settings() -> None:
    """Raises if one of Longshore's own is not understood, which is an error and no reason to step aside."""
    kv.HostPool.over([torch.zeros(1, 1, device="cpu")], [torch.zeros(1, 1, device="cpu")]).close()


def _undo(build: Build, context: Context) -> None:
    while build.buffers:
        _sglang.unregister(build.buffers.pop())
    vars(build.pool).clear()
    gc.collect()
    # SGLang books each pool against a budget that it keeps in one of these.
    for variable, value in context.items():
        variable.set(value)


def _take_over(pool: Any, build: Build, own: _own_bytes.Plan | None, load_quota: int | None) -> None:
    description, start = _layouts.describe(pool), time.monotonic()
    _check_nothing_is_left_behind(description, build.buffers)
    if own:
        slots, page = pool.size // description.page, pool.page_size // description.page
        lanes = [own.lane(description.rows[0], slots, page, load_quota)]
    else:
        lanes = [Lane.over(rows.slot_map, rows.layers, load_quota) for rows in description.rows]
    carrier = Carrier(pool, description, lanes, own.share if own else None)

    pool.longshore_carrier = carrier
    pool.can_use_write_back_jit |= pool.layout in STAGED_LAYOUTS
    # A pool whose pages move must hold them still meanwhile, which its own methods do.
    if description.locate_on_host is None:
        pool.backup_from_device_all_layer = carrier.backup_from_device_all_layer
        pool.load_to_device_per_layer = carrier.load_to_device_per_layer
    if own:
        _own_bytes.forbid_reading(pool)
    if lanes[0].pages:
        lanes[0].pages.serve_for(pool)
    _log.info(
        "Longshore carries the %s pool: %s, %.2f GB pinned in %.1f s for %d slots, "
        "block quota %d for loads and %d for saves",
        description.label,
        own.name if own else pool.layout,
        sum(lane.loads.nbytes for lane in lanes) / 1e9,
        build.pinning_seconds if build.has_memory else time.monotonic() - start,
        pool.size,
        lanes[0].loads.block_quota,
        lanes[0].saves.block_quota,
    )


def _check_nothing_is_left_behind(description: Description, buffers: list[Any]) -> None:
    """A later SGLang may give a pool one more buffer, as for scales, which we would silently never fill."""
    carried = [pair.host.untyped_storage() for rows in description.rows for own in rows.layers.values() for pair in own]
    for buffer in buffers:
        if not any(storage is buffer.untyped_storage() for storage in carried):
            raise ValueError(f"it has a host buffer of shape {tuple(buffer.shape)} that Longshore does not know")


def destroy_pool(original: Callable[..., None], pool: Any) -> None:
    carrier = getattr(pool, "longshore_carrier", None)
    if carrier:
        pool.longshore_carrier = None
        carrier.close()
    original(pool)
    if carrier:
        _drop_views(pool, carrier.host_addresses)


def _drop_views(pool: Any, addresses: set[int]) -> None:
    """SGLang unregisters its memory and keeps views of it. Ours is unpinned when its last view goes."""

    def is_view(value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.untyped_storage().data_ptr() in addresses

    for name, value in vars(pool).items():
        if is_view(value):
            setattr(pool, name, None)
        elif isinstance(value, list | tuple) and any(map(is_view, value)):
            setattr(pool, name, [])
