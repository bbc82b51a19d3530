"""SGLang's pools as sets of rows."""

from typing import Any, NamedTuple

from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

LAYOUTS = ("layer_first", "page_first", "page_first_direct", "page_head", "page_unified")


class Part(NamedTuple):
    """K, V, a group of their heads, or MLA's one buffer."""

    device: list[Any]
    """For each layer, (token, head, width)."""
    host: Any
    """(layer, page, token in page, head, width)."""


def components(pool: Any) -> list[list[Any]]:
    """K and V, or MLA's one buffer: for each layer, (token, head, width)."""
    if isinstance(pool, MLATokenToKVPoolHost):
        views = [[buffer.view(-1, 1, pool.kv_cache_dim) for buffer in pool.device_kv_buffers]]
    else:
        widths = ((pool.device_k_buffers, pool.head_dim), (pool.device_v_buffers, pool.v_head_dim))
        views = [[buffer.view(-1, pool.head_num, width) for buffer in buffers] for buffers, width in widths]
    # A draft model's cache may be longer.
    tokens = min(len(view) for component in views for view in component)
    return [[view[:tokens] for view in component] for component in views]


def parts(pool: Any) -> list[Part]:
    if isinstance(pool, MLATokenToKVPoolHost):
        return [_latent(pool)]
    keys, values = components(pool)
    if pool.layout != "page_unified":
        return [Part(keys, _by_layer(pool, pool.k_buffer)), Part(values, _by_layer(pool, pool.v_buffer))]
    # (page, group, layer, K or V, token in page, head in group, width)
    heads = pool.kv_buffer.shape[5]
    return [
        Part([layer[:, group * heads : (group + 1) * heads] for layer in device], host.transpose(0, 1))
        for group, groups_rows in enumerate(pool.kv_buffer.unbind(1))
        for device, host in zip((keys, values), groups_rows.unbind(2), strict=True)
    ]


def _latent(pool: Any) -> Part:
    (device,) = components(pool)
    host = _by_layer(pool, pool.kv_buffer.unsqueeze(3) if pool.layout == "page_unified" else pool.kv_buffer)
    # A rank that holds a shard of the layers has room for the largest shard, and its drafts follow that.
    return Part(device, [host[pool._host_layer_by_controller[layer]] for layer in pool._buffer_index_by_layer])


def _by_layer(pool: Any, host: Any) -> Any:
    match pool.layout:
        case "layer_first":
            return host.unflatten(1, (-1, pool.page_size))
        case "page_first":
            return host.transpose(0, 1).unflatten(1, (-1, pool.page_size))
        case "page_head":
            return host.permute(3, 0, 2, 1, 4)
        case _:
            return host.transpose(0, 1)


def layer_numbers(pool: Any) -> dict[int, int]:
    """From the number by which SGLang asks for a layer to its place in a part."""
    if isinstance(pool, MLATokenToKVPoolHost):
        return dict(pool._buffer_index_by_layer)
    return {layer: layer for layer in range(pool.layer_num)}
