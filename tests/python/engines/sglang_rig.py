"""SGLang's real pools and transfer engine, with the plug-in loaded by SGLang's own loader."""

import contextlib
import os
import unittest
import weakref
from types import SimpleNamespace
from unittest import mock

import stand_ins
import torch

stand_ins.for_sglang()

from sglang.srt.plugins import load_plugins  # noqa: E402

with mock.patch.dict(os.environ, LONGSHORE_SGLANG="1"):
    load_plugins()

from sglang.srt.managers.cache_controller import HiCacheController  # noqa: E402
from sglang.srt.mem_cache import device_pool_info as infos  # noqa: E402
from sglang.srt.mem_cache.l2_transfer import L2Transfer, L2TransferEngine  # noqa: E402
from sglang.srt.mem_cache.pool_host import base, common, mha, mla  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

from longshore.integrations import _counters  # noqa: E402
from longshore.integrations.sglang import _pools  # noqa: E402

# Or a line of totals could fall into any test that reads the log.
_counters.TICK_SECONDS = 3600

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def without_longshore():
    """Pools that are built meanwhile stay SGLang's own."""
    return mock.patch.object(_pools, "refusal", return_value="it is the one to compare with")


def is_without_longshore():
    return isinstance(_pools.refusal, mock.Mock)


@contextlib.contextmanager
def skipping_without_sgl_kernel():
    try:
        yield
    except NotImplementedError as cause:
        if "sgl_kernel" not in str(cause):
            raise
        raise unittest.SkipTest("SGLang's own path needs sgl_kernel") from None


def launch(**arguments):
    """What SGLang's launcher does with its arguments, before it starts the processes that load the model."""
    server_args = ServerArgs(model_path="dummy", served_model_name="dummy", chunked_prefill_size=-1, **arguments)
    server_args.resolve_once()
    server_args.check_server_args()


def enough_memory():
    """SGLang would otherwise want 10 GiB to spare."""
    return base.host_memory_budget_scope((1 << 40, 1 << 40))


def bytes_of(*tensors):
    return torch.cat([tensor.flatten().clone().view(torch.uint8).cpu() for tensor in tensors if tensor.numel()])


def pages(count, of, page):
    """The indices of `count` random pages among the first `of`."""
    return (torch.randperm(of)[:count, None] * page + torch.arange(page)).flatten()


def random_rows(*shape):
    """Any bits, as bf16."""
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, device=DEVICE).view(torch.bfloat16)


def _pointers(buffers):
    return torch.tensor([buffer.data_ptr() for buffer in buffers], dtype=torch.uint64, device=buffers[0].device)


def mha_info(keys, values, page, layout="nhd"):
    buffers = infos.KVBuffers(
        k=tuple(keys),
        v=tuple(values),
        k_data_ptrs=_pointers(keys),
        v_data_ptrs=_pointers(values),
        layout=infos.KVBufferLayout(layout),
    )
    key, value = keys[0], values[0]
    return infos.MHABufferInfo(
        buffers=buffers,
        page_size=page,
        head_num=key.shape[1],
        head_dim=key.shape[-1],
        v_head_dim=value.shape[-1],
        dtype=key.dtype,
        device=key.device,
    )


def mla_info(layers, page, owned=None, of=None):
    width = layers[0].shape[-1]
    return infos.MLABufferInfo(
        buffers=tuple(layers),
        data_ptrs=_pointers(layers),
        layer_indices=tuple(owned or range(len(layers))),
        device_layer_num=of or len(layers),
        page_size=page,
        kv_lora_rank=width - 32,
        qk_rope_head_dim=32,
        kv_cache_dim=width,
        dtype=layers[0].dtype,
        device=layers[0].device,
    )


def host_pool(info, layout, tokens, cls=None, **options):
    if isinstance(info, infos.MLABufferInfo):
        cls, options = cls or mla.MLATokenToKVPoolHost, {"target_layer_num": len(info.buffers), **options}
    options = {"pin_memory": info.device.type == "cuda", **options}
    with enough_memory():
        pool = (cls or mha.get_mha_host_pool_cls(info))(
            info,
            host_to_device_ratio=1,
            host_size=0,
            page_size=info.page_size * options.get("dcp_size", 1),
            layout=layout,
            device_capacity_tokens=tokens // 2,
            start_layer=0,
            end_layer=0,
            host_token_capacity=tokens,
            **options,
        )
    if pool.pin_memory and pool.longshore_carrier is None:
        # SGLang unregisters only in `destroy`, and a later pool may get the same addresses.
        weakref.finalize(pool, common._cuda_host_unregister, pool.kv_buffer)
    return pool


def engine_for(layout):
    return L2TransferEngine("direct" if layout == "page_first_direct" else "kernel")


def controller(host_pool, cls=HiCacheController):
    """Just enough of one to move indices."""
    made = cls.__new__(cls)
    made.mem_pool_host, made.device, made.io_backend = host_pool, DEVICE, engine_for(host_pool.layout).io_backend
    return made


def transfer(pool, host_indices, device_indices, is_save=False, **options):
    """With its indices where SGLang's cache controller puts them."""
    operation = SimpleNamespace(
        host_indices=host_indices, device_indices=device_indices.to(DEVICE), pool_transfers=None
    )
    move = HiCacheController._move_write_operation if is_save else HiCacheController._move_op_indices
    return L2Transfer(pool, None, *move(controller(pool), operation)[:2], **options)


def save(pool, slots, tokens):
    transfers = [transfer(pool, slots, tokens, is_save=True)]
    engine_for(pool.layout).submit_device_to_host(transfers).finish_event.synchronize()


def load(pool, slots, tokens, layers=None, **options):
    transfers, layers = [transfer(pool, slots, tokens, **options)], layers or pool.target_layer_num
    engine_for(pool.layout).submit_host_to_device(transfers, transfer_layer_id_max=layers).finish_event.synchronize()
