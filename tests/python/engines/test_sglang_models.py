"""A model's pools together, under SGLang's own assembler and controller: their bytes, their calls and their order."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig  # isort: skip
import sglang_models as models
from sglang.srt.mem_cache.hicache_storage import PoolTransfer
from sglang_rig import bytes_of

from longshore import kv
from longshore.integrations.sglang import _legs, counters

SAVED, LOADED = ([5, 2], [7]), ([12, 9], [14])


def round_trip(name, layout, is_ours):
    """The host's bytes after a save of two requests, and the cache's after their load into other pages."""
    with models.model(name, layout, is_ours) as model:
        assert all((counters(pool) is not None) == is_ours for pool in model.pools())
        before = bytes_of(*model.memory)
        model.load(model.save(*SAVED), *LOADED)
        host, cache = bytes_of(*model.host_memory()), bytes_of(*model.memory)
        assert host.any() and not torch.equal(cache, before)
        return host, cache


@pytest.mark.parametrize("layout", ["page_first", "page_first_direct"])
@pytest.mark.parametrize("name", models.MODELS)
def test_sglang_by_itself_leaves_the_same_bytes(name, layout):
    """With a GPU its kernels run, and else their twins."""
    with rig.skipping_without_sgl_kernel():
        expected = round_trip(name, layout, is_ours=False)
    assert all(map(torch.equal, round_trip(name, layout, is_ours=True), expected))


@pytest.mark.parametrize("setting", [("LONGSHORE_SGLANG_PACKED", "1"), ("LONGSHORE_SGLANG_LAYOUT", "page_major")])
@pytest.mark.parametrize("name", ["indexed with drafts", "recurrent", "MiniMax"])
def test_a_pool_with_bytes_of_ours_serves_beside_pools_with_sglangs(name, setting, monkeypatch):
    _, expected = round_trip(name, "page_first", is_ours=True)
    monkeypatch.setenv(*setting)
    with models.model(name) as model:
        model.load(model.save(*SAVED), *LOADED)
        assert torch.equal(bytes_of(*model.memory), expected)
        assert model.group.pin_memory  # SGLang builds a QSA indexer with the same.


@pytest.fixture
def calls(monkeypatch):
    """Each call to one of Longshore's pools, and each wait, in order."""
    made, load, save = [], kv.HostPool.load, kv.HostPool.save

    class Watched:
        def __init__(self, call, transfer):
            self.call, self.transfer = call, transfer

        def __getattr__(self, name):
            return getattr(self.transfer, name)

        def wait_layer(self, layer):
            made.append(SimpleNamespace(kind="wait", load=self.call, layer=layer))
            self.transfer.wait_layer(layer)

    def watched_load(pool, device_indices, host_indices, layers, stream):
        made.append(call := SimpleNamespace(kind="load", pool=pool, layers=sorted(layers), stream=stream))
        call.replay = lambda layers: load(pool, device_indices, host_indices, layers).synchronize()
        return Watched(call, load(pool, device_indices, host_indices, layers, stream))

    def watched_save(pool, *indices):
        made.append(SimpleNamespace(kind="save"))
        return save(pool, *indices)

    monkeypatch.setattr(kv.HostPool, "load", watched_load)
    monkeypatch.setattr(kv.HostPool, "save", watched_save)
    return made


@pytest.mark.parametrize("requests", [1, 2])
@pytest.mark.parametrize(("name", "pools", "transfers"), [("DeepSeek-V4", 6, 2), ("MiniMax", 2, 1), ("indexed", 2, 2)])
def test_pools_with_the_same_slots_travel_as_one(name, pools, transfers, requests, calls):
    with models.model(name) as model:
        model.load(model.save(*SAVED[:requests]), *LOADED[:requests])
        kinds = [call.kind for call in calls]
        assert (len(model.pools()), kinds.count("save"), kinds.count("load")) == (pools, transfers, transfers)


@pytest.mark.parametrize("sidecar", ["absent", "in one request of two", "in other pages"])
def test_a_sidecar_that_does_not_follow_its_source_moves_just_what_it_was_asked_to(sidecar):
    results = []
    for is_ours in (False, True):
        with rig.skipping_without_sgl_kernel(), models.model("MiniMax", is_ours=is_ours) as model:
            pages = torch.arange(16, 80, device=rig.DEVICE).view(4, 16)
            own = pages[3] if sidecar == "in other pages" else None
            others = [PoolTransfer(name="indexer", indices_from_pool="kv", device_indices=own)]
            model.controller.write(pages[0], extra_pools=None if sidecar == "absent" else others, flush=False)
            if sidecar == "in one request of two":
                model.controller.write(pages[1], flush=False)
            model.controller.start_writing()
            model.controller.ack_write_queue[-1].finish_event.synchronize()
            results.append(bytes_of(*model.host_memory()))
    assert torch.equal(*results)


@pytest.mark.parametrize("has_rounds", [False, True])
@pytest.mark.parametrize("name", models.MODELS)
def test_each_layers_event_follows_a_wait_for_all_that_sglang_would_have_loaded(name, has_rounds, calls, monkeypatch):
    """On the CPU every load has ended at once, so this replays only those that the stream has waited for."""
    monkeypatch.setattr(_legs, "ROUNDS_FROM_BYTES", 1 if has_rounds else 1 << 60)
    expected = []
    with rig.skipping_without_sgl_kernel(), models.model(name, is_ours=False) as model:
        saved = model.save(*SAVED)
        for events in model.controller.layer_done_counter.events:
            events.complete = lambda _: expected.append(bytes_of(*model.memory))
        model.load(saved, *LOADED)

    with models.model(name) as model:
        saved, before = model.save(*SAVED), [memory.clone() for memory in model.memory]
        for events in model.controller.layer_done_counter.events:
            events.complete = lambda _: calls.append(SimpleNamespace(kind="event"))
        model.load(saved, *LOADED)
        for memory, original in zip(model.memory, before, strict=True):
            memory.copy_(original)
        initial, events = bytes_of(*before), iter(expected)
        for call in list(calls):
            if call.kind == "wait":
                call.load.replay([layer for layer in call.load.layers if layer <= call.layer])
            elif call.kind == "event":
                assert torch.equal(bytes_of(*model.memory), next(events))
        assert next(events, None) is None and not torch.equal(initial, expected[-1])


def test_large_loads_of_two_pools_take_turns_on_one_stream_so_that_the_first_layers_come_first(calls, monkeypatch):
    with models.model("indexed with drafts") as model:
        saved = model.save(*SAVED)
        latents, indexer = (pool.longshore_carrier.lanes[0].loads for pool in model.pools())
        late_indexer_bytes = 3 * 64 * 132 * 6

        def order():
            calls.clear()
            model.load(saved, *LOADED)
            loads = [call for call in calls if call.kind == "load"]
            assert len({call.stream for call in loads}) == 1
            return [({latents: "kv", indexer: "indexer"}[call.pool], call.layers) for call in loads]

        drafts = [("indexer", [8]), ("indexer", [9])], [("kv", [8]), ("kv", [9])]
        monkeypatch.setattr(_legs, "ROUNDS_FROM_BYTES", late_indexer_bytes + 1)
        assert order() == [*drafts[0], ("indexer", [*range(8)]), *drafts[1], ("kv", [*range(8)])]
        monkeypatch.setattr(_legs, "ROUNDS_FROM_BYTES", late_indexer_bytes)
        later = [(pool, [first, first + 1]) for first in (2, 4, 6) for pool in ("indexer", "kv")]
        assert order() == [*drafts[0], ("indexer", [0, 1]), *drafts[1], ("kv", [0, 1]), *later]
