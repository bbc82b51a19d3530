"""Every kind of host pool besides MHA and MLA, against what SGLang's own code leaves on the host and in the cache."""

import contextlib
import gc
import logging
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig  # isort: skip
import sglang_kernels
import sglang_pools as pools
from sglang.kernels.ops.kvcache import hicache, nvfp4_hicache
from sglang.srt.mem_cache import memory_pool_host
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host import base, dsa, mha
from sglang_rig import bytes_of, pages

from longshore.integrations.sglang import _sglang, counters

CASES = [(name, layout) for name, (_, layouts) in pools.POOLS.items() for layout in layouts]
ONE_OF_EACH = [name for name in pools.POOLS if "," not in name and "bf16" not in name]


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.cpu.Stream, "synchronize", lambda _: None, raising=False)  # SGLang calls it on errors.


def transfer(built, host_indices, device_indices, is_save=False, **options):
    """With its indices where the controller of several pools puts them."""
    pool = built.pool
    controller = rig.controller(SimpleNamespace(layout=pool.layout), HybridCacheController)
    is_staged = is_save and pool.layout in ("page_first", "page_unified")
    indices = controller._move_pool_indices(pool, host_indices, device_indices.to(rig.DEVICE), write_back_jit=is_staged)
    return rig.L2Transfer(pool, None, *indices, **options)


def save(built, *indices):
    engine = rig.engine_for(built.pool.layout)
    engine.submit_device_to_host([transfer(built, *indices, is_save=True)]).finish_event.synchronize()


def load(built, *indices, layers):
    """The pool's `layers` are every other one of a model's. Its drafts load with the first."""
    transfers = [transfer(built, *indices, layer_mapper={2 * n + 1: layer for n, layer in enumerate(layers)}.get)]
    transfers += [transfer(built, *indices, layer_mapper={0: draft}.get, is_draft=True) for draft in built.drafts]
    engine = rig.engine_for(built.pool.layout)
    engine.submit_host_to_device(transfers, transfer_layer_id_max=2 * len(layers)).finish_event.synchronize()


def outcome(name, layout, direction, is_ours):
    """All the bytes of the host and the cache, before and after one transfer."""
    torch.manual_seed(1)
    with contextlib.nullcontext() if is_ours else rig.without_longshore():
        built = pools.build(name, layout)
    try:
        assert (counters(built.pool) is not None) == is_ours
        host = built.pool.get_hybrid_pool_buffer()
        for buffer in host:
            buffer.copy_(pools.noise(buffer.numel(), dtype=buffer.dtype).view(buffer.shape) if buffer.numel() else 0)
        before = bytes_of(*host, *built.cache)
        indices = pages(5, pools.HOST_PAGES, built.page), pages(5, built.device_pages, built.page)
        with contextlib.nullcontext() if is_ours else sglang_kernels.on_the_cpu():
            if direction == "save":
                save(built, *indices)
            else:
                load(built, *indices, layers=built.layers if direction == "load" else built.layers[2:])
        return before, bytes_of(*host, *built.cache)
    finally:
        built.pool.destroy()


def compare(name, layout, direction):
    with rig.skipping_without_sgl_kernel():
        before, expected = outcome(name, layout, direction, is_ours=False)
    has_layers = name != "page envelope"
    assert not torch.equal(before, expected) or (direction == "late layers" and not has_layers)
    assert torch.equal(outcome(name, layout, direction, is_ours=True)[1], expected)


@pytest.mark.skipif(rig.DEVICE != "cpu", reason="with a GPU, SGLang's real kernels are the oracle")
@pytest.mark.parametrize("direction", ["save", "load", "late layers"])
@pytest.mark.parametrize(("name", "layout"), CASES)
def test_sglangs_own_methods_leave_the_same_bytes(name, layout, direction):
    compare(name, layout, direction)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["save", "load"])
@pytest.mark.parametrize(("name", "layout"), CASES)
def test_sglangs_own_kernels_leave_the_same_bytes(name, layout, direction, carrier):
    compare(name, layout, direction)


# A page of the cache, in the order in which a storage back end reads its bytes.
STORED = {
    "DSA indexer": lambda cache, page: [layer[page] for layer in cache],
    "QSA indexer": lambda cache, page: [layer[4 * page : 4 * page + 4] for layer in cache],
    "K only": lambda cache, page: [torch.stack(cache, 1)[16 * page : 16 * page + 16]],
    "Mamba": lambda cache, page: [states[:, page] for states in cache],
    "V4 pages": lambda cache, page: [layer[page] for layer in cache],
    "V4 state": lambda cache, page: [layer[page] for layer in cache],
    "NVFP4": lambda cache, page: [cache[0][:, page]],
    "NVFP4 indexer": lambda cache, page: [cache[0][:, page]],
    "page envelope": lambda cache, page: [cache[0][page]],
}


@pytest.mark.parametrize("name", STORED)
def test_a_storage_back_end_reads_the_saved_page_and_a_load_brings_it_back(name, carrier):
    built = pools.build(name, "page_first")
    expected, page = bytes_of(*STORED[name](built.cache, 5)), torch.arange(built.page)
    save(built, 7 * built.page + page, 5 * built.page + page)
    assert torch.equal(bytes_of(built.pool.get_data_page(7 * built.page)), expected)
    load(built, 7 * built.page + page, 2 * built.page + page, layers=built.layers)
    assert torch.equal(bytes_of(*STORED[name](built.cache, 2)), expected)
    assert [totals.bytes for totals in counters(built.pool).values()] == [len(expected)] * 2
    built.pool.destroy()


@pytest.mark.parametrize("name", [name for name in ONE_OF_EACH if name != "page envelope"])
def test_the_pools_own_methods_are_ours_too(name):
    results = []
    for is_direct in (True, False):
        torch.manual_seed(1)
        built = pools.build(name)
        slots, tokens, targets = (torch.arange(built.page) + page * built.page for page in (7, 5, 2))
        if is_direct:
            built.pool.backup_from_device_all_layer(None, slots, tokens, "kernel")
            built.pool.load_to_device_per_layer(None, slots, targets, 2, "kernel")
        else:
            save(built, slots, tokens)
            load(built._replace(drafts=()), slots, targets, layers=[2])
        results.append(bytes_of(*built.cache, *built.pool.get_hybrid_pool_buffer()))
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["DSA indexer", "QSA indexer", "V4 state", "MXFP8", "NVFP4", "page envelope"])
def test_part_of_a_page_is_refused_and_nothing_is_written(name):
    built = pools.build(name)
    before, indices = bytes_of(*built.cache, *built.pool.get_hybrid_pool_buffer()), torch.arange(built.page + 1)
    for move in (save, lambda *arguments: load(*arguments, layers=built.layers)):
        with pytest.raises(AssertionError if name == "page envelope" else ValueError, match="page"):
            move(built, indices, indices)
    assert torch.equal(bytes_of(*built.cache, *built.pool.get_hybrid_pool_buffer()), before)
    built.pool.destroy()


def test_single_tokens_of_a_v4_page_go_to_sglangs_kernel_for_them(monkeypatch):
    monkeypatch.setattr(memory_pool_host, "transfer_cache_dsv4_mla", kernel := mock.Mock())
    built = pools.build("V4 pages", "layer_first")
    save(built, torch.tensor([3, 4]), torch.tensor([8, 9]))
    load(built, torch.tensor([3, 4]), torch.tensor([20, 21]), layers=[1])
    lists = [call.kwargs[side] for call in kernel.call_args_list for side in ("src_indices", "dst_indices")]
    assert [indices.tolist() for indices in lists] == [[8, 9], [3, 4], [3, 4], [20, 21]]
    assert {indices.device.type for indices in lists} == {rig.DEVICE}
    assert not any(totals.transfers for totals in counters(built.pool).values())


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_page_beyond_the_cache_is_an_error(name):
    built = pools.build(name)
    with pytest.raises(IndexError, match="device_indices"):
        save(built, torch.arange(built.page), torch.arange(built.page) + pools.PAGES * built.page)
    with contextlib.suppress(IndexError):
        built.pool.destroy()


def test_an_envelopes_pages_are_held_still_until_the_submission_has_ended(monkeypatch):
    built = pools.build("page envelope")
    backing = built.pool.shared_allocation_domain
    monkeypatch.setattr(backing, "release_layout", release := mock.Mock(wraps=backing.release_layout))
    transfers = [transfer(built, torch.arange(16), torch.arange(16))]
    completion = rig.engine_for("page_first").submit_host_to_device(transfers, transfer_layer_id_max=1)
    assert release.call_args.args[0] is completion.finish_event
    completion.finish_event.synchronize()
    assert counters(built.pool)["load"].transfers == 1
    built.pool.destroy()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_sglang_compiles_nothing_and_takes_no_staging_memory(name, monkeypatch):
    monkeypatch.setattr(nvfp4_hicache, "warmup_page_row_transfer", compile_kernel := mock.Mock())
    for function in ("use_hicache_tma_kernel", "_jit_hicache_staged_module"):
        monkeypatch.setattr(hicache, function, compile_kernel)
    platform = SimpleNamespace(capabilities=SimpleNamespace(hicache_device_kernels=True))
    for module in (dsa, mha, memory_pool_host):
        monkeypatch.setattr(module, "_is_cuda", True)
        monkeypatch.setattr(module, "current_platform", platform)
    pool = pools.build(name, "page_first").pool
    compile_kernel.assert_not_called()
    staging = [value for key, value in vars(pool).items() if "staging" in key and isinstance(value, torch.Tensor)]
    assert counters(pool) is not None and not any(buffer.numel() for buffer in staging)
    pool.destroy()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_destroying_a_pool_frees_the_memory_that_we_pinned(name, monkeypatch):
    monkeypatch.setattr(pools, "PIN", True)
    pool = pools.build(name).pool
    storages = [weakref.ref(buffer.untyped_storage()) for buffer in pool.get_hybrid_pool_buffer()]
    pool.destroy()
    gc.collect()
    assert storages and all(storage() is None for storage in storages)


def test_states_that_sglang_would_store_in_another_order_stay_its_own(caplog):
    temporal, conv = pools.noise(3, 8, 4, 16), pools.noise(3, 8, 3, 64).transpose(2, 3)
    with rig.enough_memory():
        pool = pools.state_pool("page_first", temporal, [conv])
    assert counters(pool) is None and "leaves MambaPoolHost to SGLang: its states are transposed" in caplog.text
    pool.destroy()


def test_a_pool_that_only_hands_out_slots_stays_sglangs(caplog):
    with caplog.at_level(logging.WARNING), rig.enough_memory():
        assert counters(pools.dsa_indexer("page_first", is_dummy=True).pool) is None
    assert "leaves DSAIndexerPoolHost to SGLang: it holds no data on this rank" in caplog.text


def test_every_host_pool_of_this_sglang_is_carried_but_two():
    def subclasses(cls):
        return [each for child in cls.__subclasses__() for each in (child, *subclasses(child))]

    theirs = {cls for cls in subclasses(base.HostKVCache) if cls.__module__.startswith("sglang.srt.")}
    left = {"HiSparseMHATokenToKVPoolHost", "NPUModelSlimMXFP8KDynamicVPerChannelHost"}
    assert {cls.__name__ for cls in theirs - set(_sglang.KINDS)} == left
