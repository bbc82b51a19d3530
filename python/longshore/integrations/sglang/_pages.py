"""A lossy pool as a storage back end sees it."""

from typing import Any, NoReturn

import torch

from longshore import kv, pinned_zeros
from longshore.integrations.sglang._codec import Coding
from longshore.integrations.sglang._settings import CODEC


class Pages:
    """Its memory, with as much of a host pool's interface as serves pages whose bytes mean nothing to their reader."""

    # The only layout in which no back end takes a page's bytes apart.
    layout = "layer_first"
    dtype = torch.uint8

    def __init__(self, coding: Coding, slots: int, is_pinned: bool) -> None:
        self.format = kv.PageFormat(coding.layers, page_slots=coding.page, codec=coding.codec, fields=coding.fields)
        self.order, self.page_size, self.dcp_size, self.pin_memory = coding.order, coding.page, coding.ranks, is_pinned
        like = torch.empty(0, dtype=self.dtype, device=coding.layers[0][0].device)
        self.kv_buffer = pinned_zeros((slots // coding.page, self.format.nbytes), like)
        self.size_per_token = self.format.nbytes / coding.page
        # Mooncake keeps a page of keys and values as two objects, and knows such a pool by this attribute.
        self._parts = len(coding.layers[0])
        if self._parts == 2:
            self.v_buffer = None

    def serve_for(self, pool: Any) -> None:
        """The controller itself moves the pages of the file back end, and asks the pool for them."""
        pool.longshore_pages = self
        for name in ("get_data_page", "get_dummy_flat_data_page", "set_from_flat_data_page"):
            setattr(pool, name, getattr(self, name))

    def at(self, indices: Any) -> list[Any]:
        """The pages of these tokens."""
        return [self.get_data_page(index) for index in indices[:: self.page_size * self.dcp_size].tolist()]

    # The rest is SGLang's interface.

    @property
    def allocator(self) -> NoReturn:
        raise ValueError(f"{CODEC} cannot be used with a back end that must allocate the pool, as standalone_storage")

    def get_data_page(self, index: Any, flat: bool = True) -> Any:
        return self.kv_buffer[int(index) // (self.page_size * self.dcp_size)]

    def get_dummy_flat_data_page(self) -> Any:
        return torch.zeros(self.format.nbytes, dtype=self.dtype, device="cpu")

    def set_from_flat_data_page(self, index: Any, data_page: Any) -> None:
        self.get_data_page(index).copy_(data_page)

    def get_hybrid_pool_buffer(self) -> list[Any]:
        return [self.kv_buffer]

    def get_page_buffer_meta(self, indices: Any) -> tuple[list[int], list[int]]:
        size = self.format.nbytes // self._parts
        addresses = [page.data_ptr() + part * size for page in self.at(indices) for part in range(self._parts)]
        return addresses, [size] * len(addresses)

    def is_stride_page_aligned(self, page_size_bytes: int = 4096) -> bool:
        """NIXL then moves a window's pages through its own buffers, as it does the others."""
        return False
