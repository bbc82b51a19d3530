"""The axes of each kind of pool. A `pool` here has only the attributes that `_sglang` lists for its kind."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from longshore.integrations.sglang import _sglang
from longshore.integrations.sglang._rows import Description, Pair, Rows, SlotMap

LAYOUTS = ("layer_first", "page_first", "page_first_direct", "page_head", "page_unified")


def describe(host_pool: Any) -> Description:
    return _DESCRIBERS[_sglang.KINDS[type(host_pool)].name](_sglang.attributes_of(host_pool))


def _mha(pool: Any) -> Description:
    keys = [buffer.view(-1, pool.head_num, pool.head_dim) for buffer in pool.device_k_buffers]
    values = [buffer.view(-1, pool.head_num, pool.v_head_dim) for buffer in pool.device_v_buffers]
    if pool.layout == "page_unified":
        # (page, group, layer, K or V, token in page, head in group, width)
        heads = pool.kv_buffer.shape[5]
        parts = [
            ([layer[:, group * heads : (group + 1) * heads] for layer in device], host.transpose(0, 1))
            for group, groups_rows in enumerate(pool.kv_buffer.unbind(1))
            for device, host in zip((keys, values), groups_rows.unbind(2), strict=True)
        ]
    else:
        parts = [(keys, _tokens_by_layer(pool, pool.k_buffer)), (values, _tokens_by_layer(pool, pool.v_buffer))]
    drafts = frozenset(range(pool.target_layer_num, len(keys)))
    return Description(pool.pool_label, [Rows(SlotMap(), _layers(*parts))], draft_layers=drafts)


def _mxfp8(pool: Any) -> Description:
    """MHA's rows, and scales that are interleaved within a page."""
    scales = _layers(
        (pool.k_scale_device_rows, pool.k_scale_host.unbind(1)), (pool.v_scale_device_rows, pool.v_scale_host.unbind(1))
    )
    return Description(pool.pool_label, [*_mha(pool).rows, Rows(SlotMap(pool.page_size), scales)], pool.page_size)


def _k_only(pool: Any) -> Description:
    layers = _layers((pool.device_k_buffers, _tokens_by_layer(pool, pool.k_buffer)))
    return Description("indexer", [Rows(SlotMap(), layers)])


def _mla(pool: Any) -> Description:
    host = _tokens_by_layer(pool, pool.kv_buffer.unsqueeze(3) if pool.layout == "page_unified" else pool.kv_buffer)
    device = [buffer.view(-1, 1, pool.kv_cache_dim) for buffer in pool.device_kv_buffers]
    # A rank that holds a shard of the layers has room for the largest shard, and its drafts follow that.
    layers = {
        layer: [Pair(device[n], host[pool.host_layer_by_controller[layer]])]
        for layer, n in pool.buffer_index_by_layer.items()
    }
    drafts = frozenset(layers) - frozenset(pool.target_layer_indices)
    return Description(pool.pool_label, [Rows(SlotMap(pool.dcp_size, pool.dcp_rank), layers)], draft_layers=drafts)


def _mamba(pool: Any) -> Description:
    """A slot is a checkpoint. The host's buffers are (slot, layer, 1, state...)."""
    states = [
        (pool.temporal_device_layers, pool.temporal_buffer),
        *zip(pool.conv_device_layers, pool.conv_buffer, strict=True),
    ]
    layers = _layers(*((device, host.squeeze(2).unbind(1)) for device, host in states if host.numel()))
    # These belong to no layer, and must have arrived when the first has.
    extras = zip(pool.slot_state_device_tensors, pool.slot_state_buffers, strict=True)
    layers[0] += [Pair(device, host) for device, host in extras if host.numel()]
    return Description("mamba", [Rows(SlotMap(), layers)])


def _dsa(pool: Any) -> Description:
    pairs = _page_pairs(pool, pool.packed_device_index_buffers, pool.index_k_with_scale_buffer)
    layers = {layer: pairs[n] for layer, n in pool.device_to_host_layer.items()}
    return _of_pages("indexer", pool.logical_page_size, layers)


def _v4_paged(pool: Any) -> Description:
    layers = _page_pairs(pool, pool.device_buffers, pool.kv_buffer)
    return _of_pages(pool.pool_name, pool.slot_page_size, layers)._replace(copies_tokens=True)


def _v4_state(pool: Any) -> Description:
    return _of_pages(pool.pool_name, pool.swa_page_size, _page_pairs(pool, pool.device_page_views, pool.kv_buffer))


def _nvfp4(pool: Any) -> Description:
    return _of_pages(pool.pool_label, pool.page_size, _page_pairs(pool, pool.device_rows, pool.kv_buffer))


def _nvfp4_index(pool: Any) -> Description:
    return _of_pages("indexer", pool.page_size, _page_pairs(pool, pool.device_rows, pool.kv_buffer))


def _envelope(pool: Any) -> Description:
    """A row is a page of all layers. The host compacts its pages, but not during a submission."""
    layers = {0: [Pair(pool.device_page_buffer, pool.host_page_buffer_view)]}
    locate = partial(pool.shared_backing.translate_indices, pool.pool_label)
    return _of_pages(pool.pool_label, pool.page_size, layers)._replace(locate_on_host=locate)


def _layers(*parts: tuple[Iterable[Any], Iterable[Any]]) -> dict[int, list[Pair]]:
    """Each part, such as K or V, has the device's layers and the host's."""
    of_parts = ([Pair(*sides) for sides in zip(device, host, strict=True)] for device, host in parts)
    return dict(enumerate(map(list, zip(*of_parts, strict=True))))


def _tokens_by_layer(pool: Any, host: Any) -> Any:
    """As (layer, page, token in page, head, width)."""
    match pool.layout:
        case "layer_first":
            return host.unflatten(1, (-1, pool.page_size))
        case "page_first":
            return host.transpose(0, 1).unflatten(1, (-1, pool.page_size))
        case "page_head":
            return host.permute(3, 0, 2, 1, 4)
        case _:
            return host.transpose(0, 1)


def _page_pairs(pool: Any, device: Iterable[Any], host: Any) -> dict[int, list[Pair]]:
    """Rows of a page's bytes. SGLang's kernels find page n at n times that size, whatever a buffer's shape."""
    host_layers = [layer.squeeze(1) for layer in (host if pool.layout == "layer_first" else host.unbind(1))]
    width = host_layers[0].shape[1]
    flat = [buffer.view(-1).view(torch.uint8) for buffer in device]
    return _layers(([rows[: len(rows) // width * width].view(-1, width) for rows in flat], host_layers))


def _of_pages(label: str, page: int, layers: dict[int, list[Pair]]) -> Description:
    return Description(label, [Rows(SlotMap(page), layers)], page)


_DESCRIBERS: dict[str, Callable[[Any], Description]] = {
    "mha": _mha,
    "mxfp8": _mxfp8,
    "k_only": _k_only,
    "mla": _mla,
    "mamba": _mamba,
    "dsa": _dsa,
    "qsa": _v4_paged,
    "v4_paged": _v4_paged,
    "v4_state": _v4_state,
    "nvfp4": _nvfp4,
    "nvfp4_index": _nvfp4_index,
    "envelope": _envelope,
}
