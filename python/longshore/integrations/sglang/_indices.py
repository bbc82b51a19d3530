"""Hooks on what SGLang's controller does with a transfer's indices before it submits them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from longshore.integrations.sglang import _sglang


def identity(transfer: Any) -> tuple[Any, ...]:
    """The same for two transfers only if their indices are. Values on the GPU could not be compared without a wait."""
    host, device = transfer.host_indices, transfer.device_indices
    return host.data_ptr(), host.shape, host.stride(), device.data_ptr(), device.shape, device.stride()


def merge_operations(original: Callable[..., Any], ops: list[Any]) -> Any:
    """SGLang concatenates each pool's indices by themselves. Pools that shared theirs before share them again."""
    merged = original(ops)
    if len(ops) == 1 or not merged.pool_transfers:
        return merged
    pieces = defaultdict(list)
    for op in ops:
        for pool, transfer in _transfers(op):
            if transfer.host_indices is None or transfer.device_indices is None:
                return merged
            if len(transfer.host_indices):
                pieces[pool].append(identity(transfer))
    firsts: dict[tuple[Any, ...], Any] = {}
    for pool, transfer in _transfers(merged):
        if pieces[pool]:
            first = firsts.setdefault(tuple(pieces[pool]), transfer)
            transfer.host_indices, transfer.device_indices = first.host_indices, first.device_indices
    return merged


def _transfers(op: Any) -> list[tuple[Any, Any]]:
    """Each under the key by which SGLang merges it. The operation itself has the main pool's indices."""
    return [(None, op), *(((side.name, side.indices_from_pool), side) for side in op.pool_transfers or ())]


def move_indices(original: Callable[..., Any], self: Any, host_indices: Any, device_indices: Any) -> Any:
    """The copy engine needs a transfer's host indices on the host, where they are until this call."""
    is_ours = getattr(self.mem_pool_host, "longshore_carrier", None)
    return (host_indices, device_indices) if is_ours else original(self, host_indices, device_indices)


def move_pool_indices(
    original: Callable[..., Any], self: Any, host_pool: Any, host_indices: Any, device_indices: Any, **kwargs: Any
) -> Any:
    """The same for one pool of several."""
    if getattr(host_pool, "longshore_carrier", None) or type(host_pool) is _sglang.PoolWithNoRows:
        return host_indices, device_indices
    return original(self, host_pool, host_indices, device_indices, **kwargs)
