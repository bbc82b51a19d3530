"""One of SGLang's host pools, as Longshore carries it."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from sglang.kernels.ops.kvcache.hicache import hicache_block_quota_from_env
from sglang.srt.environ import envs
from sglang.srt.layers.dcp.layout import maybe_dcp_kernel_indices

from longshore import _native, kv
from longshore._watch import CacheWatch
from longshore.integrations._counters import Counters
from longshore.integrations.sglang import _layouts
from longshore.kv import Transfer

_log = logging.getLogger(__package__)


class Carrier:
    """Saves and loads for a host pool that SGLang has built. It does not keep that pool alive."""

    def __init__(self, pool: Any, packed: bool) -> None:
        self.counters = Counters(_log, f"{pool.pool_label} pool")
        self._numbers = _layouts.layer_numbers(pool)
        drafts = pool.layer_num - pool.target_layer_num
        self._targets = dict(list(self._numbers.items())[: len(self._numbers) - drafts])
        self._dcp = (pool.dcp_size, pool.dcp_rank)
        self._watch = CacheWatch(_layouts.components(pool))
        device = pool._transfer_device
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None

        load_quota = hicache_block_quota_from_env(envs.SGLANG_HICACHE_LOAD_BLOCK_QUOTA)
        self._saved_page = pool.page_size if pool.layout in _layouts.PAGE_MAJOR and not packed else 1
        if packed:
            layers = list(zip(*_layouts.components(pool), strict=True))
            own = kv.HostPool(layers, pool.size, pool.page_size, block_quota=load_quota, packed=True)
            self._loads = self._saves = own._pool
        else:
            parts = _layouts.parts(pool)
            saved = parts if self._saved_page == 1 else [_layouts.by_page(part, pool.page_size) for part in parts]
            self._loads = _over(pool, parts, pool.page_size, load_quota)
            self._saves = _over(pool, saved, pool.page_size // self._saved_page, None)

    def quotas(self) -> tuple[int, int]:
        """Of loads, and of saves."""
        return _native.block_quota(self._loads), _native.block_quota(self._saves)

    def places(self, layer_ids: Iterable[Any], is_draft: bool) -> dict[int, int]:
        """Our layer for each of SGLang's that this pool holds. Only a draft's load reaches the drafts' layers."""
        numbers = self._numbers if is_draft else self._targets
        return {layer_id: numbers[layer_id] for layer_id in layer_ids if layer_id in numbers}

    def save(self, host_indices: Any, device_indices: Any) -> Transfer:
        """On the current stream."""
        self._watch.check()
        host, device, pool = self._own(host_indices), self._own(device_indices), self._saves
        if (page := self._saved_page) > 1:
            if len(host) == len(device) and _in_whole_pages(host, page) and _in_whole_pages(device, page):
                host, device = host[::page] // page, device[::page] // page
            else:
                pool = self._loads
        transfer = pool.send(True, device, host, None, None)
        self.counters.add("save", transfer)
        return transfer

    def load(self, host_indices: Any, device_indices: Any, layers: Iterable[int]) -> Transfer:
        """After the current stream's work so far, but beside it, so that it can wait for one layer at a time."""
        self._watch.check()
        host, device = self._own(host_indices), self._own(device_indices)
        if self._side is not None:
            self._side.wait_stream(torch.cuda.current_stream(self._side.device_index))
        transfer = self._loads.send(False, device, host, layers, self._side)
        self.counters.add("load", transfer)
        return transfer

    # The next two replace the pool's methods of the same names.

    def backup_from_device_all_layer(
        self, device_pool: Any, host_indices: Any, device_indices: Any, io_backend: str
    ) -> None:
        self.save(host_indices, device_indices)

    def load_to_device_per_layer(
        self,
        device_pool: Any,
        host_indices: Any,
        device_indices: Any,
        layer_id: int,
        io_backend: str,
        *,
        is_draft: bool = False,
    ) -> None:
        for layer in self.places([layer_id], is_draft).values():
            self.load(host_indices, device_indices, [layer]).wait_layer(layer)

    def close(self) -> None:
        self._watch = CacheWatch([])
        self._loads.close()
        self._saves.close()
        self.counters.report()

    def _own(self, indices: Any) -> Any:
        """This rank's share, under decode context parallelism."""
        return maybe_dcp_kernel_indices(indices, *self._dcp)


def _in_whole_pages(indices: Any, page: int) -> bool:
    """Indices on the GPU cannot be read without waiting. As in SGLang, their length alone speaks for them."""
    if len(indices) % page or not indices.is_cpu:
        return len(indices) % page == 0
    pages = indices.reshape(-1, page)
    return bool(torch.equal(pages, pages[:, :1] // page * page + torch.arange(page, dtype=pages.dtype)))


def _over(pool: Any, parts: list[_layouts.Part], page_slots: int, quota: int | None) -> _native.HostPool:
    layers = list(zip(*(part.device for part in parts), strict=True))
    host_layers = list(zip(*(part.host for part in parts), strict=True))
    return _native.pool_over(layers, host_layers, pool.kv_buffer, page_slots, quota)
