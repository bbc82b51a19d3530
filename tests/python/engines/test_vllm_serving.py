"""Requests through vLLM's own scheduler and connector, and what an operator sees of them."""

import dataclasses
import logging
from unittest import mock

import pytest

pytest.importorskip("vllm", reason="`scripts/engines` installs it")

from vllm_layers import attention
from vllm_server import PAGE_BYTES, WINDOW, Server, configure, offloading

HELD = "vllm:longshore_held_tokens"
BLOCK_BYTES = 2 * PAGE_BYTES


def prompt(first, blocks=8):
    """vLLM always computes the last token."""
    return list(range(first, first + 16 * blocks + 1))


@pytest.fixture
def log(caplog, monkeypatch, tmp_path):
    configure(tmp_path, None)  # The first one sets vLLM's logging up anew.
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    return caplog


@pytest.mark.parametrize("layout", ["LBHNC", "BLHNC"])
@pytest.mark.parametrize("windows", [(None, None), (None, WINDOW, None, WINDOW)], ids=["dense", "sliding"])
@pytest.mark.parametrize(
    "extra", [{}, {"blocks_per_chunk": 4}, {"packed": True}, {"sync_load_budget_bytes": 1 << 30}], ids=str
)
def test_a_host_hit_brings_back_every_page(tmp_path, extra, windows, layout):
    server = Server(tmp_path, offloading(**extra), [attention(window=window) for window in windows], layout)
    assert [server.serve(prompt(first)) for first in (0, 500)] == [0, 0]
    server.forget_gpu_cache()
    assert [server.serve(prompt(first, 10)) for first in (500, 0)] == [128, 128]
    assert server.connector.connector_worker.worker.counters()["load"].transfers >= 2


def test_the_metrics_and_the_log_show_it_at_work(tmp_path, log):
    server = Server(tmp_path, offloading(cpu_bytes_to_use=20 * BLOCK_BYTES))
    server.serve(prompt(0))
    assert server.metric(HELD).value == 128
    server.forget_gpu_cache()
    server.serve(prompt(0, 5))

    room = server.metric("vllm:kv_offload_config_info").labels
    assert (room["cpu_kv_cache_size_tokens"], room["cpu_kv_cache_size_bytes"]) == ("320", str(20 * BLOCK_BYTES))
    assert server.metric("vllm:external_prefix_cache_hits_total").value == 80
    assert server.metric("vllm:prompt_tokens_cached_by_source_total", source="host").value == 80
    totals = server.connector.connector_worker.worker.counters()
    for ours, theirs, blocks in (("save", "store", 8), ("load", "load", 5)):
        assert (
            server.metric(f"vllm:kv_offload_{theirs}_bytes_total").value == totals[ours].bytes == blocks * BLOCK_BYTES
        )
        assert server.metric(f"vllm:kv_offload_{theirs}_time_total").value == pytest.approx(totals[ours].seconds)

    server.loggers[1].log()
    for words in ("room for 320 tokens", f"{HELD}=128", "External prefix cache hit rate"):
        assert words in log.text


@pytest.mark.parametrize("blocks_per_chunk", [1, 4])
def test_the_held_tokens_follow_eviction_and_a_reset(tmp_path, blocks_per_chunk):
    server, held = (
        Server(tmp_path, offloading(cpu_bytes_to_use=20 * BLOCK_BYTES, blocks_per_chunk=blocks_per_chunk)),
        [],
    )
    for first in range(4):
        server.serve(prompt(first))
        held.append(server.metric(HELD).value)
    assert server.scheduler.reset_prefix_cache(reset_connector=True)
    server.serve(prompt(0, 4))
    assert [*held, server.metric(HELD).value] == [128, 256, 320, 320, 64]


def test_a_pool_too_small_for_one_chunk_holds_nothing(tmp_path):
    server = Server(tmp_path, offloading(cpu_bytes_to_use=1))
    assert server.serve(prompt(0)) == 0 and server.metric(HELD).value == 0


def test_a_manager_that_does_not_fit_costs_only_the_gauge(tmp_path, log, monkeypatch):
    from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

    with monkeypatch.context() as patch:
        patch.delattr(CPUOffloadingManager, "_get_num_free_chunks")
        server = Server(tmp_path, offloading())
    assert f"{HELD} is off" in log.text and "_get_num_free_chunks" in log.text
    server.serve(prompt(0))
    server.forget_gpu_cache()
    assert server.serve(prompt(0)) == 128


def test_async_init_is_declined_aloud(tmp_path, log, monkeypatch):
    from vllm_rig import base, cpu_spec

    if not hasattr(base.OffloadingWorker, "is_ready"):
        pytest.skip("this vLLM has no async_init")
    if hasattr(cpu_spec, "get_device_runtime"):
        runtime = type(cpu_spec.get_device_runtime())
        monkeypatch.setattr(runtime, "capabilities", dataclasses.replace(runtime.capabilities, async_init=True))
    else:
        monkeypatch.setattr(cpu_spec, "current_platform", mock.Mock())
    server = Server(tmp_path, offloading(async_init=True))
    server.serve(prompt(0))
    assert "async_init has no effect" in log.text and server.metric(HELD).value == 128
