"""One of SGLang's host pools, as Longshore carries it."""

import weakref
from typing import Any

from longshore.integrations.sglang._lane import Lane
from longshore.integrations.sglang._rows import Description
from longshore.integrations.sglang._sharing import Share
from longshore.integrations.sglang._tally import Tally


class Carrier:
    """Saves and loads for a host pool that SGLang has built. It does not keep that pool alive."""

    def __init__(self, pool: Any, description: Description, lanes: list[Lane], share: Share | None) -> None:
        self.label, self.page, self.draft_layers = description.label, description.page, description.draft_layers
        self.locate_on_host, self._copies_tokens = description.locate_on_host, description.copies_tokens
        self.lanes, self.share, self.tally = lanes, share, Tally(f"{description.label} pool")
        self._pool: Any = weakref.proxy(pool)
        hosts = (pair.host for rows in description.rows for pairs in rows.layers.values() for pair in pairs)
        self.host_addresses = {host.untyped_storage().data_ptr() for host in hosts if not host.is_meta}

    def close(self) -> None:
        for lane in self.lanes:
            lane.close()
        self.tally.close()

    # The next two replace the pool's methods of the same names.

    def backup_from_device_all_layer(
        self, device_pool: Any, host_indices: Any, device_indices: Any, io_backend: str = "kernel"
    ) -> None:
        self._refuse_if_shared()
        if len(host_indices) % self.page:
            indices = self._for_sglangs_kernel(host_indices, device_indices)
            self._pool.__class__.backup_from_device_all_layer(self._pool, device_pool, *indices, io_backend)
            return
        for lane in self.lanes:
            host, device = map(lane.slot_map.slots, (host_indices, device_indices))
            self.tally.counters.add("save", lane.save(host, device))

    def load_to_device_per_layer(
        self,
        device_pool: Any,
        host_indices: Any,
        device_indices: Any,
        layer_id: int,
        io_backend: str = "kernel",
        *,
        is_draft: bool = False,
    ) -> None:
        self._refuse_if_shared()
        if len(host_indices) % self.page:
            indices = self._for_sglangs_kernel(host_indices, device_indices)
            self._pool.__class__.load_to_device_per_layer(
                self._pool, device_pool, *indices, layer_id, io_backend, is_draft=is_draft
            )
            return
        for lane in self.lanes:
            if layer_id in lane.numbers and (is_draft or layer_id not in self.draft_layers):
                host, device = map(lane.slot_map.slots, (host_indices, device_indices))
                lane.follow_current_stream()
                transfer = lane.load(host, device, [lane.numbers[layer_id]])
                transfer.wait_layer(lane.numbers[layer_id])
                self.tally.counters.add("load", transfer)

    def _refuse_if_shared(self) -> None:
        """Only a submission keeps the ranks in step."""
        if self.share:
            raise ValueError(f"the shared {self.label} pool moves only whole pages, through SGLang's transfer engine")

    def _for_sglangs_kernel(self, host_indices: Any, device_indices: Any) -> tuple[Any, Any]:
        """Part of a page is not a row of ours."""
        if not self._copies_tokens:
            raise ValueError(f"the {self.label} pool moves whole pages of {self.page}, not {len(host_indices)} tokens")
        return host_indices.to(self.lanes[0].device), device_indices.to(self.lanes[0].device)
