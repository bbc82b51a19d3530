"""A small one of each kind of SGLang's host pools, over a cache of random bytes."""

import contextlib
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import msgspec
import sglang_kernels
import sglang_rig as rig
import torch
from sglang.srt.mem_cache import device_pool_info as infos
from sglang.srt.mem_cache import memory_pool_host as v4
from sglang.srt.mem_cache.deepseek_v4_buffer_info import DSV4StateBufferInfo
from sglang.srt.mem_cache.pool_host import dsa, mamba, mha, minimax_m3_nvfp4, qsa, unified

LAYERS, PAGES, HOST_PAGES, PAGE = 3, 8, 12, 16
PIN = rig.DEVICE == "cuda"


class Built(NamedTuple):
    pool: Any
    cache: list[torch.Tensor]
    page: int = PAGE
    """The indices that name one page."""
    layers: tuple[int, ...] = tuple(range(LAYERS))
    drafts: tuple[int, ...] = ()
    device_pages: int = PAGES


def noise(*shape, dtype=torch.uint8):
    shape = (*shape[:-1], shape[-1] * dtype.itemsize)
    return torch.randint(256, shape, dtype=torch.uint8).to(rig.DEVICE).view(dtype)


def _backend(layout):
    return rig.engine_for(layout).io_backend


def _anchor(page=PAGE):
    return SimpleNamespace(page_size=page, size=HOST_PAGES * page, page_num=HOST_PAGES)


def dsa_indexer(layout, key_layout="paged_fp8_keys_with_scales", page=PAGE, device_page=PAGE, **options):
    """Layers 0 and 2 of four have an indexer, and so has the draft, in a longer buffer."""
    key_layout = infos.IndexKeyLayout(key_layout)
    width = key_layout.page_bytes(device_page)
    cache = [noise(PAGES, width), noise(PAGES, width), noise(PAGES + 1, width)]
    pool = dsa.DSAIndexerPoolHost(
        infos.IndexKeyBufferInfo(page_size=device_page, buffers=tuple(cache), compress_ratio=1, key_layout=key_layout),
        layer_mapping={0: 0, 2: 1, 4: 2},
        target_device_layer_num=4,
        num_host_pages=HOST_PAGES,
        transfer_page_size=page,
        layout=layout,
        buffer_device=rig.DEVICE,
        dtype=torch.uint8,
        pin_memory=PIN,
        io_backend=_backend(layout),
        **options,
    )
    return Built(pool, cache, page * options.get("dcp_size", 1), (0, 1, 2, 3), (4,), PAGES * device_page // page)


def padded_dsa_indexer(layout):
    with mock.patch.object(dsa, "get_storage_page_align", return_value=4096):
        return dsa_indexer(layout)


def _key_rows(cache, ratio):
    key_layout = infos.IndexKeyLayout.KEY_ROWS
    return infos.IndexKeyBufferInfo(page_size=PAGE, buffers=tuple(cache), compress_ratio=ratio, key_layout=key_layout)


def qsa_indexer(layout):
    cache = list(noise(LAYERS, PAGES * PAGE // 4, 1, 64, dtype=torch.bfloat16))
    pool = qsa.QSAIndexerPoolHost(_key_rows(cache, 4), num_host_pages=HOST_PAGES, layout=layout, pin_memory=PIN)
    return Built(pool, cache)


def k_only(layout):
    cache = list(noise(LAYERS, PAGES * PAGE, 2, 64, dtype=torch.bfloat16))
    pool = mha.MHATokenToKOnlyPoolHost(_key_rows(cache, 1), _anchor(), layout, PIN, io_backend=_backend(layout))
    return Built(pool, cache)


def state_pool(layout, temporal, conv, extras=(), drafts=()):
    info = infos.MambaStateBufferInfo(temporal=temporal, conv=tuple(conv), extra_checkpoint_buffers=tuple(extras))
    options = {"device_capacity": HOST_PAGES - 1, "pin_memory": PIN, "mtp_draft_buffer_infos": drafts}
    return mamba.MambaPoolHost(info, 1, 0, layout=layout, **options)


def _states(layers, width=16):
    conv = [noise(layers, PAGES, channels, 3, dtype=torch.bfloat16) for channels in (64, 8)]
    return noise(layers, PAGES, 2, 4, 16, dtype=torch.float32)[..., :width].contiguous(), conv


def mamba_states(layout, width=16):
    temporal, conv = _states(LAYERS, width)
    return Built(state_pool(layout, temporal, conv), [temporal, *conv], 1)


def mamba_with_extras_and_draft(layout):
    (temporal, conv), (draft_temporal, draft_conv) = _states(LAYERS), _states(1)
    extras = [noise(PAGES, 3, dtype=torch.int64), noise(PAGES, dtype=torch.int32), noise(PAGES, 2, 16)]
    draft = infos.MambaStateBufferInfo(temporal=draft_temporal, conv=tuple(draft_conv))
    pool = state_pool(layout, temporal, conv, extras, [draft])
    return Built(pool, [temporal, *conv, *extras, draft_temporal, *draft_conv], 1, drafts=(LAYERS,))


def interleaved_mamba(layout):
    """As in unified memory, where a slot holds all the layers' states."""
    slots = noise(PAGES, LAYERS, 64 + 16, dtype=torch.float32)
    temporal, conv = (states.transpose(0, 1).unflatten(2, (4, -1)) for states in slots.split([64, 16], 2))
    return Built(state_pool(layout, temporal, [conv]), [slots], 1)


def v4_paged(layout, row=(1728,), dtype=torch.uint8):
    cache = [noise(PAGES + layer, *row, dtype=dtype) for layer in range(LAYERS)]
    pool = v4.DeepSeekV4PagedHostPool("c4", cache, cache[0][0].nbytes, HOST_PAGES, PAGE, layout, pin_memory=PIN)
    return Built(pool, cache)


def v4_state(layout):
    cache = list(noise(LAYERS, PAGES, 512))
    states = [DSV4StateBufferInfo(pages=pages, ring_size=8, dtype=torch.float32) for pages in cache]
    return Built(v4.DeepSeekV4StateHostPool("c4_state", states, HOST_PAGES, PAGE, layout, pin_memory=PIN), cache)


def mxfp8(layout):
    rows, scales = noise(2, LAYERS, PAGES * 128, 2, 64), noise(2, LAYERS, PAGES, 2, 32, 4, 2)
    interleaved = infos.KVScaleLayout.MXFP8_INTERLEAVED
    buffers = infos.KVScaleBuffers(k=tuple(scales[0]), v=tuple(scales[1]), layout=interleaved)
    info = msgspec.structs.replace(rig.mha_info(*rows, 128), scales=buffers)
    with sglang_kernels.staged_saves() if rig.is_without_longshore() else contextlib.nullcontext():
        return Built(rig.host_pool(info, layout, HOST_PAGES * 128, pin_memory=PIN), [rows, scales], 128)


def _page_rows(slab):
    return infos.PageRowBufferInfo(slab=slab, rows=tuple(slab), row_bytes=slab.shape[2], page_size=128, num_pages=PAGES)


def nvfp4(layout):
    slab, layers = noise(LAYERS, PAGES, 128 * 144), {"start_layer": 0, "end_layer": LAYERS}
    pool = minimax_m3_nvfp4.MiniMaxM3Nvfp4MainKVPoolHost(
        _page_rows(slab), 1, 0, 128, layout, PIN, device_capacity_tokens=(HOST_PAGES - 1) * 128, **layers
    )
    return Built(pool, [slab], 128)


def nvfp4_indexer(layout):
    slab, layers = noise(LAYERS, PAGES, 128 * 72), {"start_layer": 0, "end_layer": LAYERS}
    pool = minimax_m3_nvfp4.MiniMaxM3Nvfp4IndexKPoolHost(_page_rows(slab), _anchor(128), layout, PIN, **layers)
    return Built(pool, [slab], 128)


def envelope(layout):
    """It grows downward, so a page's index on the host is not its place."""
    pages = noise(PAGES, PAGE * 96)
    info = infos.PageEnvelopeBufferInfo(
        allocation=pages.view(-1), registration_bytes=pages.nbytes, pages=pages, page_size=PAGE, grow_direction="down"
    )
    tokens = (HOST_PAGES - 1) * PAGE
    cache = SimpleNamespace(device=rig.DEVICE, page_size=PAGE, host_capacity_tokens=tokens, start_layer=0, end_layer=3)
    pool = unified.UnifiedPageEnvelopeHostPool(cache, 1, 0, PAGE, layout, PIN, _buffer_info=info)
    assert len(pool.alloc(HOST_PAGES * PAGE))
    return Built(pool, [pages])


_COMMON = ("layer_first", "page_first", "page_first_direct")
_OF_PAGES, _OF_STATES = (*_COMMON, "page_unified"), _COMMON[1:]

# Each builder with the layouts that SGLang gives it.
POOLS = {
    "DSA indexer": (dsa_indexer, _OF_PAGES),
    "DSA indexer, FP4": (lambda layout: dsa_indexer(layout, "paged_fp4_keys_with_scales"), ("page_first",)),
    "DSA indexer, pages of one": (lambda layout: dsa_indexer(layout, "paged_fp4_keys", 1, 1), ("page_first",)),
    "DSA indexer, sharded by token": (lambda layout: dsa_indexer(layout, dcp_size=2, dcp_rank=1), _COMMON),
    "DSA indexer, two pages in a row": (lambda layout: dsa_indexer(layout, device_page=2 * PAGE), _COMMON[:2]),
    "DSA indexer, sharded by layer": (lambda layout: dsa_indexer(layout, layer_sharded=True), ("layer_first",)),
    "DSA indexer, padded for storage": (padded_dsa_indexer, ("page_first_direct",)),
    "QSA indexer": (qsa_indexer, _OF_PAGES),
    "K only": (k_only, _COMMON),
    "Mamba": (mamba_states, _OF_STATES),
    "Mamba, convolution only": (lambda layout: mamba_states(layout, width=0), _OF_STATES),
    "Mamba, extras and a draft": (mamba_with_extras_and_draft, _OF_STATES),
    "Mamba, interleaved": (interleaved_mamba, ("page_first",)),
    "V4 pages": (v4_paged, _OF_PAGES),
    "V4 pages of bf16": (lambda layout: v4_paged(layout, (4, 1, 64), torch.bfloat16), ("page_first",)),
    "V4 state": (v4_state, _OF_PAGES),
    "MXFP8": (mxfp8, ("page_first",)),
    "NVFP4": (nvfp4, _COMMON),
    "NVFP4 indexer": (nvfp4_indexer, _COMMON),
    "page envelope": (envelope, ("page_first_direct",)),
}


def build(name, layout=None):
    builder, layouts = POOLS[name]
    with rig.enough_memory():
        return builder(layout or layouts[0])
