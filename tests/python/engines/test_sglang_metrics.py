"""What an operator sees of a host hit, with SGLang's own prefix tree: its metrics and ours, and the log."""

import logging
from array import array

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig  # isort: skip
import sglang_models as models
import stand_ins

stand_ins.for_sglangs_tree()

from prometheus_client import REGISTRY  # noqa: E402
from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams  # noqa: E402
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot  # noqa: E402
from sglang.srt.mem_cache.radix_cache import RadixKey  # noqa: E402
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache  # noqa: E402
from sglang.srt.observability.metrics_collector import RadixCacheMetricsCollector  # noqa: E402

from longshore.integrations.sglang import _tally, counters  # noqa: E402

LABELS = {"tp_rank": "3"}


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setattr(_tally, "_open", type(_tally._open)())
    earlier = set(REGISTRY._collector_to_names)
    yield RadixCacheMetricsCollector(labels=LABELS)
    for metric in set(REGISTRY._collector_to_names) - earlier:
        REGISTRY.unregister(metric)


def metric(name, **labels):
    return REGISTRY.get_sample_value(name, {**LABELS, **labels})


def ours(name):
    return [metric(f"longshore:{name}_bytes_total", direction=direction) for direction in ("save", "load")]


def host_hit(params, collector, tokens):
    """Caches a prefix, evicts it from the device, and loads it back. It returns the tree."""
    params.tree_slots, params.tree_core_backend = (TreeSlot(component="FULL", family=TREE_TOKEN),), "python"
    tree = UnifiedRadixCache(params)
    tree.metrics_collector = collector
    tree.init_hicache(None, params)
    key = RadixKey(array("q", range(tokens)))
    tree.insert(InsertParams(key=key, value=params.token_to_kv_pool_allocator.alloc(tokens)))
    tree.writing_check(write_back=True)
    assert tree.evict(EvictParams(num_tokens=tokens)).num_tokens_evicted == tokens
    match = tree.match_prefix(MatchPrefixParams(key=key))
    assert match.host_hit_length == tokens and tree.load_back(match.best_match_node)
    tree.ready_to_load_host_cache()
    tree.cache_controller.ack_load_queue[0].finish_event.synchronize()
    tree.loading_check()
    return tree


def test_sglangs_metrics_and_ours_and_the_log_agree_on_a_host_hit(collector, caplog):
    caplog.set_level(logging.INFO, "longshore")
    assert ours("transfer") == ours("link") == [0, 0]
    with models.serving():
        tree = host_hit(models.minimax()[0], collector, 48)
    moved = 48 * (4 * 2 * 2 * 64 + 3 * 64) * 2  # K and V of four layers, and the index keys of three.
    assert ours("transfer") == ours("link") == [moved, moved]
    assert [metric(f"sglang:{name}_bytes_total") for name in ("hicache_backup", "load_back")] == [moved, moved]
    assert [metric(f"sglang:{name}_tokens_total", pool="kv") for name in ("hicache_backup", "load_back")] == [48, 48]
    assert [totals.transfers for totals in counters(tree.full_kv_pool_host).values()] == [1, 1]

    caplog.clear()
    tree.release_host_resources()
    (line,) = (record.message for record in caplog.records if record.name.startswith("longshore."))
    assert line.startswith("Longshore, kv + indexer pools: saved 1 transfers")
    assert line.endswith("48 of 528 slots in use")


def test_the_link_counter_shows_what_packing_saves(collector, monkeypatch):
    monkeypatch.setenv("LONGSHORE_SGLANG_PACKED", "1")
    with models.serving():
        host_hit(models.indexed()[0], collector, 128).release_host_resources()
    latents, keys = 128 * 8 * 576 * 2, 128 * 8 * 132
    assert ours("transfer") == [latents + keys] * 2
    assert all(0.75 <= (link - keys) / latents < 0.8 for link in ours("link"))


def test_ours_count_each_byte_once_even_where_sglang_counts_a_page_for_each_token(collector):
    with models.model("DeepSeek-V4") as model:
        for page in (1, 3):
            model.save([page])
            collector.increment_backup_num_bytes(model.controller.ack_write_queue[-1].num_bytes)
        moved = 2 * sum(len(pool.get_data_page(0)) for pool in model.pools())
    assert ours("transfer") == [moved, 0] and metric("sglang:hicache_backup_bytes_total") > 10 * moved


@pytest.mark.gpu
def test_sglangs_durations_span_our_transfers(collector):
    with models.serving():
        tree = host_hit(models.indexed()[0], collector, 512)
    totals = counters(tree.full_kv_pool_host)
    torch.cuda.synchronize(rig.DEVICE)
    for name, direction in (("hicache_backup", "save"), ("load_back", "load")):
        assert metric(f"sglang:{name}_duration_seconds_sum") >= 0.99 * totals[direction].seconds > 0
    tree.release_host_resources()
