"""Twins of SGLang's copy kernels for the CPU, so that its pools' own methods can run there as the tests' oracle.

Like the kernels, they know only addresses, strides and sizes. Which pages and layers move is still SGLang's code.
"""

import contextlib
import ctypes
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.mem_cache import memory_pool_host
from sglang.srt.mem_cache.pool_host import common, dsa, mamba, mha, mha_mxfp8, mla


def _copy(src, src_stride, src_indices, dst, dst_stride, dst_indices, size):
    for source, target in zip(src_indices.tolist(), dst_indices.tolist(), strict=True):
        ctypes.memmove(dst + target * dst_stride, src + source * src_stride, size)


def per_layer(src, dst, src_indices, dst_indices, item_size):
    _copy(src.data_ptr(), item_size, src_indices, dst.data_ptr(), item_size, dst_indices, item_size)


def per_layer_pf_lf(src, dst, src_indices, dst_indices, layer_id, item_size, src_layout_dim):
    first = src.data_ptr() + layer_id * item_size
    _copy(first, src_layout_dim, src_indices, dst.data_ptr(), item_size, dst_indices, item_size)


def all_layer(src_layers, dst_layers, src_indices, dst_indices, item_size, num_layers):
    for src, dst in zip(src_layers.tolist()[:num_layers], dst_layers.tolist(), strict=True):
        _copy(src, item_size, src_indices, dst, item_size, dst_indices, item_size)


def all_layer_lf_pf(src_layers, dst, src_indices, dst_indices, item_size, dst_layout_dim, num_layers):
    for layer, src in enumerate(src_layers.tolist()[:num_layers]):
        _copy(src, item_size, src_indices, dst.data_ptr() + layer * item_size, dst_layout_dim, dst_indices, item_size)


def staged_lf_pf(ptr_src, src_indices, dst_indices, staging, dst, page_size):
    all_layer_lf_pf(ptr_src, dst, src_indices, dst_indices, staging[0, 0].nbytes, dst[0].nbytes, len(ptr_src))


def one_layer(cache_dst, indices_dst, cache_src, indices_src, element_dim):
    cache_dst.view(-1, element_dim)[indices_dst] = cache_src.view(-1, element_dim)[indices_src]


def direct(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for src, dst in zip(src_layers, dst_layers, strict=True):
        per_layer(src, dst, src_indices, dst_indices, src[0].nbytes)


def per_layer_direct_pf_lf(src_ptrs, dst_ptrs, src_indices, dst_indices, layer_id, page_size):
    for src, dst in zip(src_ptrs, dst_ptrs, strict=True):
        pages, host = (src_indices[::page_size] // page_size, dst_indices[::page_size]), src[:, layer_id]
        _copy(host.data_ptr(), _stride(host), pages[0], dst.data_ptr(), dst[0].nbytes, pages[1], host[0].nbytes)


def all_layer_direct_lf_pf(src_ptrs, dst_ptrs, src_indices, dst_indices, page_size):
    pages = src_indices[::page_size], dst_indices[::page_size] // page_size
    for src, host in zip(src_ptrs, (layer for dst in dst_ptrs for layer in dst.unbind(1)), strict=True):
        _copy(src.data_ptr(), src[0].nbytes, pages[0], host.data_ptr(), _stride(host), pages[1], host[0].nbytes)


def _stride(tensor):
    return tensor.stride(0) * tensor.itemsize


def _for_keys_and_values(kernel, **names):
    """`names` gives the one-buffer kernel's parameter for each pattern of the two-buffer kernel's."""

    def both(**arguments):
        sides = [{name: arguments.pop(pattern.format(side)) for name, pattern in names.items()} for side in "kv"]
        for own in sides:
            kernel(**own, **arguments)

    return both


_TWINS = {
    "transfer_kv_per_layer_mla": per_layer,
    "transfer_kv_per_layer_mla_pf_lf": per_layer_pf_lf,
    "transfer_kv_all_layer_mla": all_layer,
    "transfer_kv_all_layer_mla_lf_pf": all_layer_lf_pf,
    "transfer_kv_direct": direct,
    "transfer_kv_per_layer_direct_pf_lf": per_layer_direct_pf_lf,
    "transfer_kv_all_layer_direct_lf_pf": all_layer_direct_lf_pf,
    "transfer_kv_mamba_pf_lf": per_layer_pf_lf,
    "transfer_kv_mamba_lf_pf": lambda src_ptrs, **arguments: all_layer_lf_pf(src_ptrs, **arguments),
    "transfer_kv_per_layer_pf_lf": _for_keys_and_values(per_layer_pf_lf, src="src_{}", dst="dst_{}"),
    "transfer_kv_all_layer_lf_pf": _for_keys_and_values(all_layer_lf_pf, src_layers="src_{}_layers", dst="dst_{}"),
    "jit_transfer_hicache_one_layer_mla": one_layer,
    "jit_transfer_hicache_all_layer_mla_staged_lf_pf": staged_lf_pf,
    "jit_transfer_hicache_all_layer_staged_lf_pf": _for_keys_and_values(
        staged_lf_pf, ptr_src="{}_ptr_src", staging="staging_{}", dst="dst_{}"
    ),
}


@contextlib.contextmanager
def on_the_cpu():
    """With a GPU it changes nothing."""
    with contextlib.ExitStack() as patches:
        if not torch.cuda.is_available():
            for module in (memory_pool_host, dsa, mamba, mha, mha_mxfp8, mla):
                patches.enter_context(mock.patch.dict(vars(module), _TWINS))
            patches.enter_context(mock.patch.object(common, "_cuda_host_register"))
        yield


@contextlib.contextmanager
def staged_saves():
    """SGLang's own MXFP8 pool is built only where its staged kernel compiles."""
    with contextlib.ExitStack() as patches:
        if not torch.cuda.is_available():
            platform = SimpleNamespace(capabilities=SimpleNamespace(hicache_device_kernels=True))
            changes = {"current_platform": platform, "_is_cuda": True, "can_use_hicache_jit_kernel": lambda **_: False}
            patches.enter_context(mock.patch.dict(vars(mha), changes))
            for module in (mha, mha_mxfp8):
                patches.enter_context(mock.patch.object(module, "can_use_write_back_jit_kernel", return_value=True))
        yield
