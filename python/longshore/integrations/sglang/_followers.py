"""The bytes of the pools that will have a slot for each of a KV pool's, foreseen from the caches on the device.

SGLang builds them after that pool, some only once the prefix tree stands. Too high a figure only costs tokens.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from longshore.integrations.sglang import _sglang


class Followers(NamedTuple):
    """For one token."""

    dsa_bytes: float
    """Of the indexer that is shared if its cache is."""
    other_bytes: float


def of_full_pool(params: Any) -> Followers:
    """Its indexers, and the drafts' caches that do not lie within it."""
    drafts = params.mtp_draft_device_pools
    indexers = [
        info
        for cache in (params.token_to_kv_pool_allocator.get_kvcache(), *drafts)
        for info in _buffer_infos(cache)
        if isinstance(info, _sglang.IndexerInfo)
    ]
    dsa = [info for info in indexers if info.key_layout.value != "key_rows"]
    apart = [
        *(draft.swa_kv_pool for draft in drafts if getattr(draft, "swa_uses_full_indices", False)),
        *(draft for draft in params.sidecar_draft_device_pools if not draft.follows_target_swa_ids),
    ]
    dsa_bytes = sum(map(_token_bytes, dsa))
    return Followers(dsa_bytes, sum(map(_token_bytes, indexers)) - dsa_bytes + sum(map(_cache_token_bytes, apart)))


def of_window_pool(params: Any) -> Followers:
    """The windows of separate drafts."""
    windows = (
        draft if draft.follows_target_swa_ids else getattr(draft, "swa_kv_pool", None)
        for draft in params.sidecar_draft_device_pools
    )
    return Followers(0, sum(map(_cache_token_bytes, windows)))


def _buffer_infos(cache: Any) -> Iterator[Any]:
    """Without those of its window."""
    for part in (cache, getattr(cache, "full_kv_pool", None), getattr(cache, "index_k_pool", None)):
        if part is not None:
            with suppress(NotImplementedError):  # It only holds other caches.
                yield from (info.buffer_info for info in part.get_device_pool_infos())


def _cache_token_bytes(cache: Any) -> float:
    return sum(map(_token_bytes, _buffer_infos(cache)))


def _token_bytes(info: Any) -> float:
    if isinstance(info, _sglang.IndexerInfo):
        return len(info.buffers) * info.page_bytes / info.page_size if info.buffers else 0
    if isinstance(info, _sglang.LatentInfo):
        return float(len(info.buffers) * info.kv_cache_dim * info.dtype.itemsize)
    values = len(info.buffers.k) * info.head_num * (info.head_dim + info.v_head_dim)
    # MXFP8 has a byte of scale for 32 values.
    return float(values * (info.dtype.itemsize + (0 if info.scales is None else 1 / 32)))
