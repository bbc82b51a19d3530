"""Small caches of whole models, with the host pools and the controller that SGLang assembles for them."""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import sglang_kernels
import sglang_rig as rig
import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import (
    attach_hybrid_pool_to_unified_cache,
    build_hicache_draft_sidecars,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_context

PAGES, BF16, FP8, DEVICE = 16, torch.bfloat16, torch.float8_e4m3fn, rig.DEVICE


def _params(cache, page, requests=None, has_window=False, **options):
    tokens = PAGES * page
    if has_window:
        allocator = SWATokenToKVPoolAllocator(tokens, tokens, page, cache.dtype, DEVICE, cache, False)
    else:
        allocator = PagedTokenToKVPoolAllocator(tokens, page, cache.dtype, DEVICE, cache, False)
    requests = requests or memory_pool.ReqToTokenPool(4, 64, DEVICE, False)
    return CacheInitParams(False, requests, allocator, page, **options)


def indexed(drafts=0, dtype=BF16, width=576, layers=8):
    """MLA with an indexer, as DeepSeek-V3.2 and GLM-5."""

    def cache(layers):
        return memory_pool.DSATokenToKVPool(PAGES * 64, 64, 512, dtype, 64, layers, DEVICE, 128, False, width)

    return _params(cache(layers), 64, mtp_draft_device_pools=tuple(cache(1) for _ in range(drafts))), ()


def dense(dtype=BF16, **options):
    cache = memory_pool.MHATokenToKVPool(PAGES * 16, 16, dtype, 2, 64, 4, DEVICE, False, **options)
    return _params(cache, 16), ()


def windowed():
    cache = SWAKVPool(PAGES * 16, PAGES * 16, 16, BF16, 2, 64, [0, 1, 3], [2, 4], DEVICE)
    return _params(cache, 16, has_window=True), (ComponentType.SWA,)


def windowed_with_draft():
    """The draft has only a window, which it addresses as the model does its full layers."""
    params, components = windowed()
    draft = SWAKVPool(PAGES * 16, PAGES * 16, 16, BF16, 4, 64, [0], [], DEVICE)
    draft.swa_uses_full_indices, params.mtp_draft_device_pools = True, (draft,)
    return params, components


def with_separate_draft(params, components):
    """Another model, whose pools SGLang builds once the tree stands."""
    page = params.page_size
    if ComponentType.SWA in components:
        draft = SWAKVPool(PAGES * page, PAGES * page, page, BF16, 2, 64, [0, 1], [2], DEVICE)
    else:
        draft = memory_pool.MHATokenToKVPool(PAGES * page, page, BF16, 4, 64, 2, DEVICE, False)
    params.sidecar_draft_device_pools = (draft,)
    return params, components


def recurrent(**mla):
    """As Qwen3.5, or with MLA as Kimi-Linear."""
    shape = Mamba2StateShape.create(
        tp_world_size=1, intermediate_size=64, n_groups=1, num_heads=2, head_dim=32, state_size=16, conv_kernel=4
    )
    requests = memory_pool.HybridReqToTokenPool(
        size=4,
        mamba_size=PAGES,
        mamba_spec_state_size=4,
        row_width=64,
        device=DEVICE,
        enable_memory_saver=False,
        cache_params=Mamba2CacheParams(shape=shape, layers=[0, 1, 3]),
        mamba_layer_ids=[0, 1, 3],
        enable_mamba_extra_buffer=False,
    )
    cache = memory_pool.HybridLinearKVPool(PAGES * 16, BF16, 16, 2, 64, [2, 4], DEVICE, requests.mamba_pool, **mla)
    params = _params(cache, 16, requests)
    params.token_to_kv_pool_allocator.state = requests.state
    return params, (ComponentType.MAMBA,)


def deepseek_v4():
    tokens, ratios = PAGES * 256, [0, 4, 128, 4, 128]
    sizes = tokens, tokens // 4, tokens // 128, (PAGES + 1) * 8, (PAGES + 1) * 128
    cache = DeepSeekV4TokenToKVPool(
        4, *sizes, 256, 256, FP8, torch.float32, torch.float32, 448, 64, 128, len(ratios), DEVICE, False, ratios
    )
    return _params(cache, 256, has_window=True), (ComponentType.SWA,)


def minimax():
    """MHA with an indexer of keys alone."""
    sparse, layers = [1, 2, 3], {"start_layer": 0, "end_layer": 4}
    cache = memory_pool.MiniMaxSparseKVPool(PAGES * 16, 16, BF16, 2, 64, 64, [0], sparse, DEVICE, sparse, **layers)
    return _params(cache, 16), ()


MODELS = {
    "indexed": indexed,
    "indexed with drafts": lambda: indexed(drafts=2),
    "windowed": windowed,
    "windowed with a draft": windowed_with_draft,
    "recurrent": recurrent,
    "recurrent with MLA": lambda: recurrent(use_mla=True, kv_lora_rank=96, qk_rope_head_dim=32),
    "DeepSeek-V4": deepseek_v4,
    "MiniMax": minimax,
}


@contextlib.contextmanager
def serving(layout="page_first", **arguments):
    backend = rig.engine_for(layout).io_backend
    arguments = {"hicache_ratio": 2.0, "hicache_mem_layout": layout, "hicache_io_backend": backend, **arguments}
    with get_context().override_server_args(enable_hierarchical_cache=True, **arguments), rig.enough_memory():
        yield


def cache_memory(params):
    """The bytes of every allocation that the cache has for its rows, found with no help from the host pools."""
    found, seen = {}, set()

    def search(value):
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if value.is_floating_point() or value.dtype == torch.uint8:
                storage = value.untyped_storage()
                found[storage.data_ptr()] = torch.empty(0, dtype=torch.uint8, device=value.device).set_(storage)
        elif isinstance(value, list | tuple | dict):
            for item in value.values() if isinstance(value, dict) else value:
                search(item)
        elif type(value).__module__.startswith("sglang.srt.mem_cache") and hasattr(value, "__dict__"):
            search(vars(value))

    search(
        (
            params.token_to_kv_pool_allocator.get_kvcache(),
            params.mtp_draft_device_pools,
            params.sidecar_draft_device_pools,
        )
    )
    return list(found.values())


class Model:
    """It gives the controller the work that SGLang's prefix tree would."""

    def __init__(self, name, group=None, stages=None):
        """`name` is one of the `MODELS`, or such a function. The groups are of its ranks, and of its pipeline's."""
        self.params, components = MODELS.get(name, name)()
        self.params.tp_cache_group, self.params.pp_cache_group = group, stages
        self.memory = cache_memory(self.params)
        for memory in self.memory:
            memory.copy_(torch.randint(256, memory.shape, dtype=torch.uint8))
        tree = mock.Mock(components={component: mock.Mock() for component in (ComponentType.FULL, *components)})
        attach_hybrid_pool_to_unified_cache(tree, self.params, None, load_cache_event=threading.Event())
        self.group, self.controller = tree.host_pool_group, tree.cache_controller
        self.sources = {
            call.args[0].pool_name: call.args[0].indices_from_pool for call in tree.register_sidecar_pool.call_args_list
        }
        if drafts := self.params.sidecar_draft_device_pools:
            tree.req_to_token_pool = self.params.req_to_token_pool
            tree.token_to_kv_pool_allocator = self.params.token_to_kv_pool_allocator
            for spec, entry in zip(
                *build_hicache_draft_sidecars(draft_device_pools=drafts, tree_cache=tree), strict=True
            ):
                self.controller.register_host_pool_entry(entry)
                self.sources[spec.pool_name] = spec.indices_from_pool

    def _work(self, pages, saved=None):
        """The main pool's tokens in these pages, and the other pools' transfers. They use the next pages."""
        others = []
        for name, entry in self.group.entry_map.items():
            if name in self.sources:
                others.append(PoolTransfer(name=name, indices_from_pool=self.sources[name]))
            elif entry is not self.group.anchor_entry:
                indices = _indices([page + 1 for page in pages], entry.host_pool.page_size)
                others.append(PoolTransfer(name=name, device_indices=indices, host_indices=saved and saved.sides[name]))
        return _indices(pages, self.group.page_size), others

    def save(self, *requests):
        """Each request is a list of pages. All go in one submission."""
        saved = []
        for pages in requests:
            tokens, others = self._work(pages)
            slots = self.controller.write(tokens, extra_pools=others, flush=False)
            saved.append(SimpleNamespace(slots=slots, sides={other.name: other.host_indices for other in others}))
        self.controller.start_writing()
        self.controller.ack_write_queue[-1].finish_event.synchronize()
        return saved

    def load(self, saved, *requests, wait=True):
        for own, pages in zip(saved, requests, strict=True):
            tokens, others = self._work(pages, own)
            self.controller.load(own.slots, extra_pools=others, device_indices=tokens)
        self.controller.start_loading()
        if wait:
            self.controller.ack_load_queue[-1].finish_event.synchronize()

    def pools(self):
        """Those that hold rows."""
        return [entry.host_pool for entry in self.group.entries if entry.host_pool.size_per_token]

    def host_bytes(self):
        """What those take, be it SGLang's memory or Longshore's."""
        lanes = (lane for pool in self.pools() for lane in pool.longshore_carrier.lanes)
        return sum(lane.loads.nbytes for lane in lanes)

    def host_memory(self):
        buffers = (
            getattr(pool, "get_hybrid_pool_buffer", lambda pool=pool: [pool.kv_buffer])() for pool in self.pools()
        )
        return [buffer for own in buffers for buffer in own]


def _indices(pages, page):
    return (torch.tensor(pages)[:, None] * page + torch.arange(page)).flatten().to(DEVICE)


@contextlib.contextmanager
def model(name, layout="page_first", is_ours=True, group=None, stages=None, **arguments):
    with contextlib.ExitStack() as stack:
        stack.enter_context(serving(layout, **arguments))
        if not is_ours:
            stack.enter_context(rig.without_longshore())
            stack.enter_context(sglang_kernels.on_the_cpu())
        torch.manual_seed(1)
        made = Model(name, group, stages)
        stack.callback(made.group.destroy)
        yield made
