"""One of SGLang's host pools, as Longshore carries it."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from sglang.kernels.ops.kvcache.hicache import hicache_block_quota_from_env
from sglang.srt.environ import envs
from sglang.srt.layers.dcp.layout import maybe_dcp_kernel_indices

from longshore import kv
from longshore.integrations._counters import Counters
from longshore.integrations.sglang import _layouts
from longshore.kv import Transfer

_log = logging.getLogger(__package__)


class Carrier:
    """Saves and loads for a host pool that SGLang has built. It does not keep that pool alive.

    With `own_options` the slots lie in a pool of ours, and else in SGLang's own buffer.
    """

    def __init__(self, pool: Any, own_options: dict[str, Any] | None) -> None:
        self.counters = Counters(_log, f"{pool.pool_label} pool")
        self._numbers = _layouts.layer_numbers(pool)
        drafts = pool.layer_num - pool.target_layer_num
        self._targets = dict(list(self._numbers.items())[: len(self._numbers) - drafts])
        self._dcp = (pool.dcp_size, pool.dcp_rank)
        device = pool._transfer_device
        self._side = torch.cuda.Stream(device) if device.type == "cuda" else None

        load_quota = hicache_block_quota_from_env(envs.SGLANG_HICACHE_LOAD_BLOCK_QUOTA)
        if own_options:
            layers = list(zip(*_layouts.components(pool), strict=True))
            self._loads = kv.HostPool(layers, pool.size, pool.page_size, block_quota=load_quota, **own_options)
        else:
            self._loads = _over(pool, load_quota)
        self._saves = self._loads if own_options or load_quota is None else _over(pool, None)

    def quotas(self) -> tuple[int, int]:
        """Of loads, and of saves."""
        return self._loads.block_quota, self._saves.block_quota

    def places(self, layer_ids: Iterable[Any], is_draft: bool) -> dict[int, int]:
        """Our layer for each of SGLang's that this pool holds. Only a draft's load reaches the drafts' layers."""
        numbers = self._numbers if is_draft else self._targets
        return {layer_id: numbers[layer_id] for layer_id in layer_ids if layer_id in numbers}

    def save(self, host_indices: Any, device_indices: Any) -> Transfer:
        """On the current stream."""
        transfer = self._saves.save(self._own(device_indices), self._own(host_indices))
        self.counters.add("save", transfer)
        return transfer

    def load(self, host_indices: Any, device_indices: Any, layers: Iterable[int]) -> Transfer:
        """After the current stream's work so far, but beside it, so that it can wait for one layer at a time."""
        host, device = self._own(host_indices), self._own(device_indices)
        if self._side is not None:
            self._side.wait_stream(torch.cuda.current_stream(self._side.device_index))
        transfer = self._loads.load(device, host, layers, self._side)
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
        self._loads.close()
        self._saves.close()
        self.counters.report()

    def _own(self, indices: Any) -> Any:
        """This rank's share, under decode context parallelism."""
        return maybe_dcp_kernel_indices(indices, *self._dcp)


def _over(pool: Any, block_quota: int | None) -> kv.HostPool:
    parts = _layouts.parts(pool)
    layers = list(zip(*(part.device for part in parts), strict=True))
    host_layers = list(zip(*(part.host for part in parts), strict=True))
    return kv.HostPool.over(layers, host_layers, block_quota=block_quota)
