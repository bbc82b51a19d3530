"""The plug-in itself: its switches, which pools it takes, their memory, and what it tells the operator."""

import gc
import logging
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig
from sglang.kernels.ops.kvcache import hicache
from sglang.srt.managers import cache_controller
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.pool_host import base, common, mha, mla
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.runtime_context import get_context

import longshore
from longshore.integrations.sglang import _load_plugin, counters

FIRST = torch.arange(4)


@pytest.fixture(autouse=True)
def log(caplog):
    caplog.set_level(logging.INFO, "longshore")
    return lambda: [record for record in caplog.records if record.name.startswith("longshore.")]


def mha_info(**options):
    return rig.mha_info(*rig.random_rows(2, 3, 64, 4, 32), 4, **options)


def test_installing_it_changes_nothing():
    program = """
import os, sys
os.environ.pop("LONGSHORE_SGLANG", None)
from sglang.srt import plugins
assert "longshore" in plugins.load_plugins_by_group(plugins.GENERAL_PLUGINS_GROUP)
plugins.load_plugins()
assert not plugins.HookRegistry._hooks and "sglang.srt.mem_cache.l2_transfer" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_switch_that_is_not_understood_is_an_error(monkeypatch):
    monkeypatch.setenv("LONGSHORE_SGLANG", "yes")
    with pytest.raises(ValueError, match="LONGSHORE_SGLANG: expected 0 or 1"):
        _load_plugin()


@pytest.mark.parametrize("change", ["gone", "other parameters"])
def test_after_an_upgrade_that_moves_a_target_it_hooks_nothing_and_says_so(change, monkeypatch, log):
    monkeypatch.setenv("LONGSHORE_SGLANG", "1")
    monkeypatch.setattr(HookRegistry, "register", mock.Mock())
    monkeypatch.setattr(rig.L2TransferEngine, "submit_host_to_device", lambda self, transfers, layer_num: None)
    if change == "gone":
        monkeypatch.delattr(rig.L2TransferEngine, "submit_host_to_device")
    _load_plugin()
    HookRegistry.register.assert_not_called()
    (record,) = log()
    assert record.levelname == "ERROR" and "submit_host_to_device" in record.message


def test_if_sglang_fails_to_apply_one_hook_it_takes_no_pool_and_says_so(monkeypatch, log):
    lost = "sglang.srt.mem_cache.pool_host.mamba.MambaPoolHost.destroy"
    monkeypatch.setattr(HookRegistry, "_patched", HookRegistry._patched - {lost})
    assert counters(rig.host_pool(mha_info(), "page_first_direct", 96, io_backend="direct")) is None
    (record,) = log()
    assert record.levelname == "ERROR" and lost in record.message


def test_a_pool_that_we_do_not_handle_keeps_sglangs_code_with_one_line_that_says_why(log):
    calls = []

    class Quantised(mha.MHATokenToKVPoolHost):
        def load_to_device_per_layer(self, device_pool, host_indices, device_indices, layer_id, io_backend, is_draft):
            calls.append(layer_id)

    pool = rig.host_pool(mha_info(), "page_first_direct", 96, Quantised, io_backend="direct")
    rig.load(pool, FIRST, FIRST)
    assert calls == [0, 1, 2] and counters(pool) is None
    assert [record.message for record in log()] == [
        "Longshore leaves Quantised to SGLang: its class has transfers of its own"
    ]


def test_a_pool_of_another_kind_is_announced_once(log):
    class MambaPool:
        layout, prepare_transfer_indices = "page_first_direct", base.HostKVCache.prepare_transfer_indices
        load_to_device_per_layer_physical = mock.Mock()

    for _ in range(2):
        rig.load(MambaPool(), FIRST, FIRST, layers=3)
    assert MambaPool.load_to_device_per_layer_physical.call_count == 6
    assert [record.message for record in log()] == [
        "Longshore leaves MambaPool to SGLang: it is of no kind that Longshore knows"
    ]


def test_the_controllers_leave_host_indices_on_the_host_for_our_pools_alone(monkeypatch):
    monkeypatch.setattr(cache_controller, "async_h2d_tensor", lambda indices, device: "moved")
    ours = rig.host_pool(mha_info(), "page_first", 96)
    theirs = SimpleNamespace(layout="page_first", can_use_write_back_jit=False)
    hybrid = rig.controller(theirs, HybridCacheController)
    assert rig.controller(ours).move_indices(FIRST, None)[0] is FIRST
    assert hybrid._move_pool_indices(ours, FIRST, None, write_back_jit=False)[0] is FIRST
    assert rig.controller(theirs).move_indices(FIRST, None)[0] == "moved"
    assert hybrid._move_pool_indices(theirs, FIRST, None, write_back_jit=False)[0] == "moved"


def test_hisparse_keeps_its_pool(log):
    with get_context().override_server_args(enable_hisparse=True):
        assert counters(rig.host_pool(mha_info(), "layer_first", 96, io_backend="direct")) is None
    assert "HiSparse" in log()[0].message


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_unified"])
@pytest.mark.parametrize("kind", ["mha", "mla"])
def test_sglang_compiles_nothing_for_a_pool_of_ours(kind, layout, monkeypatch):
    compile_kernel = mock.Mock()
    for name in ("use_hicache_tma_kernel", "_jit_hicache_staged_module", "_jit_page_unified_write_back"):
        monkeypatch.setattr(hicache, name, compile_kernel)
    for module in (base, mha, mla):
        monkeypatch.setattr(module, "_is_cuda", True)
    for module in (mha, mla):
        platform = SimpleNamespace(capabilities=SimpleNamespace(hicache_device_kernels=True))
        monkeypatch.setattr(module, "current_platform", platform)
    info = mha_info() if kind == "mha" else rig.mla_info(rig.random_rows(3, 64, 1, 128), 4)

    assert mha.prepare_mha_write_back_staging(mha_info(), layer_num=3, page_size=4) is None
    rig.host_pool(info, layout, 96)
    compile_kernel.assert_not_called()
    with rig.without_longshore():
        theirs = rig.host_pool(info, layout, 96)
    assert theirs.can_use_jit and theirs.can_use_write_back_jit == (layout != "layer_first")


def test_the_pools_memory_is_ours_and_destroying_the_pool_frees_it(monkeypatch):
    monkeypatch.setattr(common, "alloc_mmap", None)
    pool = rig.host_pool(mha_info(), "page_first", 1 << 17, pin_memory=True)
    address = pool.kv_buffer.data_ptr()
    assert longshore.memory_kind(pool.kv_buffer) == ("pinned" if rig.DEVICE == "cuda" else "host")
    rig.save(pool, FIRST, FIRST)

    def is_mapped():
        spans = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
        return any(int(start, 16) <= address < int(end, 16) for start, end in spans)

    assert is_mapped()
    pool.destroy()
    gc.collect()
    assert not is_mapped()


def test_a_storage_back_ends_memory_stays_its_own():
    info = mha_info()
    pool = rig.host_pool(info, "page_first", 96, allocator_type="shm")
    rig.save(pool, FIRST, FIRST)
    shared = torch.frombuffer(pool.allocator.mm, dtype=torch.int16)
    assert torch.equal(shared[:128], info.buffers.k[0][0].view(torch.int16).flatten().cpu())
    pool.destroy()


def test_the_log_shows_the_pool_sglangs_quota_and_the_totals(monkeypatch, log):
    monkeypatch.setenv("SGLANG_HICACHE_LOAD_BLOCK_QUOTA", "12")
    monkeypatch.setenv("LONGSHORE_BLOCK_QUOTA", "3")
    pool = rig.host_pool(mha_info(), "page_first", 1 << 15)
    for _ in range(3):
        rig.save(pool, FIRST, FIRST)
    rig.load(pool, FIRST, FIRST)
    pool.destroy()
    start, first_totals, last_totals = (record.message for record in log())
    assert "page_first, 0.05 GB pinned in" in start and "block quota 12 for loads and 3 for saves" in start
    assert "saved 1 transfers" in first_totals
    assert "saved 3 transfers" in last_totals and "loaded 1 transfers" in last_totals
