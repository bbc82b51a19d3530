"""SGLang's transfer engine over pools that Longshore carries: the host's bytes, the cache's, and the events."""

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig
from sglang_rig import load, random_rows, save

from longshore.integrations.sglang import counters

LAYERS, TOKENS, HOST_TOKENS, PAGE = 3, 64, 96, 4
MHA_LAYOUTS = ["layer_first", "page_first", "page_first_direct", "page_head", "page_unified"]
POOLS = [
    *(("mha", layout) for layout in MHA_LAYOUTS),
    *(("mla", layout) for layout in MHA_LAYOUTS if layout != "page_head"),
    ("narrow values", "page_first"),
    ("narrow values", "page_first_direct"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def bits(tensor):
    return tensor.view(torch.int16).cpu().clone()


def pages(count, of, page=PAGE):
    return (torch.randperm(of // page)[:count, None] * page + torch.arange(page)).flatten()


def build(kind, layout, page=PAGE, tokens=TOKENS, host_tokens=HOST_TOKENS):
    """The cache's components, each (layer, token, head, width), and a host pool for them."""
    if kind == "mla":
        cache = [random_rows(LAYERS, tokens, 1, 128)]
        return cache, rig.host_pool(rig.mla_info(cache[0], page), layout, host_tokens)
    cache = [random_rows(LAYERS, tokens, 4, width) for width in (32, 32 if kind == "mha" else 16)]
    return cache, rig.host_pool(rig.mha_info(*cache, page), layout, host_tokens, head_group_num=2)


def host_bits(pool):
    return [bits(buffer) for buffer in (pool.kv_buffer if isinstance(pool.kv_buffer, tuple) else [pool.kv_buffer])]


def write_row(host, pool, is_mla, component, layer, slot, row):
    """Where SGLang's source says that a row goes."""
    page, token = divmod(slot, pool.page_size)
    if pool.layout == "page_unified" and not is_mla:
        host[0][page, :, layer, component, token] = row.unflatten(0, (2, -1))
        return
    buffer = host[component] if is_mla or len(host) == 2 else host[0][component]
    match pool.layout:
        case "layer_first":
            buffer[layer, slot] = row
        case "page_first":
            buffer[slot, layer] = row
        case "page_head":
            buffer[page, :, token, layer] = row
        case _:
            buffer[page, layer, token] = row


def same(found, expected):
    return all(torch.equal(bits(one), other) for one, other in zip(found, expected, strict=True))


@pytest.mark.parametrize("page", [1, PAGE, 64])
@pytest.mark.parametrize(("kind", "layout"), POOLS)
def test_a_save_writes_sglangs_layout_and_a_load_brings_it_back(kind, layout, page, carrier):
    cache, pool = build(kind, layout, page, 8 * page, 12 * page)
    slots, tokens, targets = pages(5, 12 * page, page), pages(5, 8 * page, page), pages(5, 8 * page, page)
    host, expected = host_bits(pool), [bits(component) for component in cache]
    for n, component in enumerate(expected):
        for layer in range(LAYERS):
            for slot, row in zip(slots.tolist(), component[layer, tokens], strict=True):
                write_row(host, pool, kind == "mla", n, layer, slot, row)
        component[:, targets] = component[:, tokens]

    save(pool, slots, tokens)
    assert same(host_bits(pool), host)
    load(pool, slots, targets)
    assert same(cache, expected)
    moved = len(slots) * pool.size_per_token
    assert [(totals.transfers, totals.bytes) for totals in counters(pool).values()] == [(1, moved), (1, moved)]


# The other layouts need `sgl_kernel`.
@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_unified"])
@pytest.mark.parametrize("kind", ["mha", "mla"])
def test_sglangs_own_kernels_leave_the_same_bytes(kind, layout):
    results = []
    for is_ours in (True, False):
        torch.manual_seed(1)
        if is_ours:
            cache, pool = build(kind, layout)
        else:
            with rig.without_longshore():
                cache, pool = build(kind, layout)
        assert (counters(pool) is not None) == is_ours
        slots = pages(9, HOST_TOKENS)
        save(pool, slots, pages(9, TOKENS))
        load(pool, slots, pages(9, TOKENS))
        results.append(host_bits(pool) + [bits(component) for component in cache])
    assert same(*results)


@pytest.mark.parametrize("pages_touched", [1, 2])  # With two, there are as many slots as in a whole page.
def test_a_save_of_part_of_a_page_writes_only_that_part(pages_touched, carrier):
    cache, pool = build("mla", "page_first_direct")
    expected = host_bits(pool)
    expected[0][2 : 2 + pages_touched, :, 1:3] = bits(cache[0])[:, [7, 20]]
    save(pool, torch.tensor([9, 10, 13, 14][: 2 * pages_touched]), torch.tensor([7, 20] * pages_touched))
    assert same(host_bits(pool), expected)


def test_a_cache_whose_layers_are_interleaved():
    unified = random_rows(TOKENS, LAYERS, 2, 4, 32)
    pool = rig.host_pool(rig.mha_info(*unified.permute(2, 1, 0, 3, 4), PAGE), "page_first", HOST_TOKENS)
    expected, slots = bits(unified), pages(2, HOST_TOKENS)
    expected[8:16] = expected[:8]
    save(pool, slots, torch.arange(8))
    load(pool, slots, torch.arange(8, 16))
    assert same([unified], [expected])


def test_a_cache_with_heads_outside_tokens_keeps_its_pages_bytes():
    cache = random_rows(2, LAYERS, TOKENS // PAGE, 4, PAGE, 32)
    pool = rig.host_pool(rig.mha_info(*cache, PAGE, "hnd"), "page_first_direct", HOST_TOKENS)
    save(pool, torch.arange(8, 12), torch.arange(20, 24))
    assert torch.equal(bits(pool.kv_buffer[:, 2]).flatten(), bits(cache[:, :, 5]).flatten())


def test_each_pool_of_a_hybrid_model_loads_the_layers_that_map_to_it():
    (full, full_pool), (window, window_pool) = build("mla", "page_first"), build("mla", "layer_first")
    expected, slots = [bits(full[0]), bits(window[0])], pages(2, HOST_TOKENS)
    for pool in (full_pool, window_pool):
        save(pool, slots, torch.arange(8))
    expected[0][:, 8:16] = expected[0][:, :8]
    expected[1][[0, 2], 16:24] = expected[1][[0, 2], :8]
    transfers = [
        rig.transfer(full_pool, slots, torch.arange(8, 16), layer_mapper={0: 0, 2: 1, 4: 2}.get),
        rig.transfer(window_pool, slots, torch.arange(16, 24), layer_mapper={1: 0, 3: 2}.get),
    ]
    done = []
    engine = rig.engine_for("page_first")
    completion = engine.submit_host_to_device(transfers, transfer_layer_id_max=5, on_layer_done=done.append)
    completion.finish_event.synchronize()
    assert done == [0, 1, 2, 3, 4]
    assert same([full[0], window[0]], expected)


def test_a_shard_of_the_layers_and_a_draft_layer(carrier):
    """This rank holds layers 2 and 3 of 5 in a pool with room for three; the draft's is number 5."""
    cache, draft = random_rows(2, TOKENS, 1, 128), random_rows(1, TOKENS + 8, 1, 128)
    options = {"target_layer_num": 3, "layer_shard_enabled": True, "draft_buffer_infos": [rig.mla_info(draft, PAGE)]}
    pool = rig.host_pool(rig.mla_info(cache, PAGE, owned=(2, 3), of=5), "page_first", HOST_TOKENS, **options)
    host, expected = host_bits(pool), [bits(cache), bits(draft)]
    host[0][4:8, [0, 1, 3]] = torch.cat([rows[:, :4] for rows in expected]).transpose(0, 1)
    save(pool, torch.arange(4, 8), torch.arange(4))
    assert same(host_bits(pool), host)

    expected[0][:, 8:12] = expected[0][:, :4]
    load(pool, torch.arange(4, 8), torch.arange(8, 12), layers=6)
    assert same([cache, draft], expected)
    expected[1][:, 8:12] = expected[1][:, :4]
    load(pool, torch.arange(4, 8), torch.arange(8, 12), layer_mapper={0: 5}.get, is_draft=True)
    assert same([cache, draft], expected)


def test_a_context_parallel_rank_moves_its_own_tokens():
    cache = random_rows(LAYERS, TOKENS, 1, 128)
    pool = rig.host_pool(rig.mla_info(cache, PAGE), "page_unified", HOST_TOKENS, dcp_size=2, dcp_rank=1)
    expected = bits(cache)
    expected[:, 20:24] = expected[:, 4:8]
    save(pool, torch.arange(16, 24), torch.arange(8, 16))
    assert torch.equal(bits(pool.kv_buffer[2]), expected[:, 4:8, 0])
    load(pool, torch.arange(16, 24), torch.arange(40, 48))
    assert same([cache], [expected])


def test_the_pools_own_methods_are_ours_too():
    cache, pool = build("mha", "page_first")
    expected = [bits(component) for component in cache]
    for component in expected:
        component[1, 8:12] = component[1, :4]
    pool.backup_from_device_all_layer(None, torch.arange(4), torch.arange(4), "kernel")
    pool.load_to_device_per_layer(None, torch.arange(4), torch.arange(8, 12), 1, "kernel")
    assert same(cache, expected)


@pytest.mark.parametrize("is_save", [True, False])
def test_a_bad_index_is_an_error_and_never_done(is_save, monkeypatch):
    monkeypatch.setattr(torch.cpu.Stream, "synchronize", lambda _: None, raising=False)  # SGLang calls it on errors.
    _, pool = build("mha", "page_first")
    engine = rig.engine_for("page_first")
    transfers = [rig.transfer(pool, torch.arange(4), torch.tensor([0, 1, 2, TOKENS]), is_save)]
    with pytest.raises(IndexError, match="device_indices"):
        if is_save:
            completion = engine.submit_device_to_host(transfers)
        else:
            completion = engine.submit_host_to_device(transfers, transfer_layer_id_max=LAYERS)
        while not completion.finish_event.query():
            pass


@pytest.mark.parametrize("move", [save, load])
def test_a_cache_whose_memory_has_gone_is_refused(move, monkeypatch):
    monkeypatch.setattr(torch.cpu.Stream, "synchronize", lambda _: None, raising=False)
    (_, values), pool = build("mha", "page_first")
    values.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="a tensor's memory was resized or moved"):
        move(pool, torch.arange(4), torch.arange(4))


def test_the_last_layers_event_does_not_call_a_failed_load_done(monkeypatch):
    class LayerEvents:
        finish_event = torch.get_device_module().Event()

        def complete(self, layer):
            self.finish_event.record()

    class FailedOnTheGpu:
        seconds = None

        def wait_layer(self, layer):
            pass

        def done(self):
            raise IndexError("a row was skipped")

    (_, pool), events = build("mha", "page_first"), LayerEvents()
    monkeypatch.setattr(pool.longshore_carrier.lanes[0], "load", lambda *_: FailedOnTheGpu())
    transfers = [rig.transfer(pool, torch.arange(4), torch.arange(4), False)]
    engine = rig.engine_for("page_first")
    engine.submit_host_to_device(transfers, transfer_layer_id_max=LAYERS, on_layer_done=events.complete)
    with pytest.raises(IndexError, match="a row was skipped"):
        while not events.finish_event.query():
            pass


@pytest.mark.gpu
def test_a_layers_event_follows_earlier_work_and_that_layer():
    cache = random_rows(24, 8192, 1, 512)
    pool = rig.host_pool(rig.mla_info(cache, 64), "page_first", 8192)
    expected, everything = cache.view(torch.int16).clone(), torch.arange(8192)
    save(pool, everything, everything)
    transfers, events = [rig.transfer(pool, everything, everything)], [torch.cuda.Event() for _ in cache]
    engine, seen = rig.engine_for("page_first"), torch.zeros_like(expected)

    torch.cuda._sleep(50_000_000)
    cache.zero_()
    completion = engine.submit_host_to_device(
        transfers, transfer_layer_id_max=len(cache), on_layer_done=lambda layer: events[layer].record()
    )
    assert not completion.finish_event.query()
    for layer, event in enumerate(events):
        event.wait()
        seen[layer] = cache[layer].view(torch.int16)
    assert torch.equal(seen, expected)
    completion.finish_event.synchronize()
    assert completion.start_event.elapsed_time(completion.finish_event) > 0
