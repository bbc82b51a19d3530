"""What only a real GPU shows: order, lifetimes, and that nothing waits."""

import mmap
import weakref

import pytest
import torch

from longshore import kv

pytestmark = pytest.mark.gpu


def stall():
    """Keeps the current stream busy for some tenths of a second, and returns an event after that."""
    torch.cuda._sleep(500_000_000)
    return torch.cuda.current_stream().record_event()


def random_cache(layers, slots, row):
    return list(torch.randint(1, 256, (layers, slots, row), dtype=torch.uint8, device="cuda"))


@pytest.mark.parametrize("side", [False, True], ids=["legacy default stream", "side stream"])
@pytest.mark.parametrize("run", [1, 64])
def test_saves_and_loads_return_while_the_stream_is_busy(side, run):
    cache = random_cache(8, 4096, 4096)
    original = torch.stack(cache)
    pool = kv.HostPool(cache, slots=4096, page_slots=run)
    host = torch.arange(4096).view(-1, run).flip(0).flatten()
    device, reverse = torch.arange(4096, device="cuda"), torch.arange(4095, -1, -1, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.default_stream()):
        stalled = stall()
        saved, loaded = pool.save(device, host), pool.load(reverse, host)
        loaded.wait_layer(7)
        host.zero_()  # The calls have their own copies.
        assert not (saved.done() or loaded.done() or stalled.query()) and loaded.seconds is None
    loaded.synchronize()
    assert torch.equal(torch.stack(cache), original.flip(1))


def test_wait_layer_orders_the_current_stream_alone():
    cache = random_cache(32, 4096, 4096)
    original, slots, side = torch.stack(cache), torch.arange(4096, device="cuda"), torch.cuda.Stream()
    pool = kv.HostPool(cache, slots=4096)
    pool.save(slots, slots)
    seen = [torch.empty_like(layer).copy_(layer.zero_()) for layer in cache]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stall()
    transfer = pool.load(slots, slots, stream=side)
    for n, layer in enumerate(cache):
        transfer.wait_layer(n)
        seen[n].copy_(layer)
        if n == 0:
            first = torch.cuda.current_stream().record_event()
    first.synchronize()
    assert not transfer.done()
    assert torch.equal(torch.stack(seen), original)


@pytest.mark.parametrize("where", ["cuda", "pinned"])
def test_indices_and_rows_that_the_stream_still_writes_have_their_final_values(where):
    cache = torch.zeros(4, 16, device="cuda")
    pool, late = kv.HostPool([cache], slots=4), torch.tensor([3], device="cuda")
    index = torch.zeros(1, dtype=torch.int64)
    index = index.cuda() if where == "cuda" else index.pin_memory()
    stall()
    cache.fill_(9)
    index.copy_(late, non_blocking=True)
    pool.save(index, index).synchronize()
    assert pool.host_layers[0][:, 0].tolist() == [0, 0, 0, 9]


def test_what_the_caller_drops_lives_until_the_transfer_ends():
    dst, src = torch.zeros(64, 1024, device="cuda"), torch.ones(64, 1024).pin_memory()
    slots, side = torch.arange(64, device="cuda"), torch.cuda.Stream()
    kv.copy_rows(dst, slots[:1], src, slots[:1]).synchronize()
    storages = [weakref.ref(array.untyped_storage()) for array in (src, slots)]
    with torch.cuda.stream(side):
        stall()
    kv.copy_rows(dst, slots, src, slots, stream=side)
    del src, slots
    assert all(storage() is not None for storage in storages)

    side.synchronize()
    assert dst.all()
    kv.copy_rows(dst, torch.tensor([0]), dst, torch.tensor([1])).synchronize()
    assert all(storage() is None for storage in storages)


def test_a_small_copy_does_not_queue_behind_a_long_load():
    cache, slots = random_cache(32, 8192, 4096), torch.arange(8192)
    pool, side = kv.HostPool(cache, slots=8192, page_slots=64), torch.cuda.Stream()
    small, target = torch.ones(1024).pin_memory(), torch.zeros(1024, device="cuda")
    torch.cuda.synchronize()
    transfer = pool.load(slots, slots, stream=side)
    target.copy_(small, non_blocking=True)
    torch.cuda.current_stream().synchronize()
    assert not transfer.done()


def test_memory_that_an_engine_registered_in_pieces_is_copied():
    piece, runtime = 2 << 20, torch.cuda.cudart()
    host = torch.frombuffer(mmap.mmap(-1, 4 * piece), dtype=torch.uint8).view(16, -1)
    cache, slots = random_cache(1, 16, host.shape[1])[0], torch.arange(16)
    starts = [host.data_ptr() + n * piece for n in range(4)]
    for start in starts:
        with pytest.raises(ValueError, match="dst: it is ordinary host memory"):
            kv.copy_rows(host, slots, cache, slots)
        assert runtime.cudaHostRegister(start, piece, 0) == runtime.cudaError.success
    kv.copy_rows(host, slots, cache, slots).synchronize()
    back = torch.zeros_like(cache)
    kv.copy_rows(back, slots, host, slots).synchronize()
    for start in starts:
        runtime.cudaHostUnregister(start)
    assert torch.equal(host, cache.cpu()) and torch.equal(back, cache)


def test_torch_can_copy_any_part_of_a_large_pool():
    pool = kv.HostPool(random_cache(1, 1, 1 << 20), slots=600)
    rows = pool.host_layers[0][250:520].fill_(7)
    assert (rows.to("cuda") == 7).all()


def test_a_bad_index_on_the_gpu_raises_and_the_gpu_stays_usable():
    cache = torch.ones(4, 8, device="cuda")
    pool, good, bad = kv.HostPool([cache], slots=4), torch.tensor([0, 1]), torch.tensor([2, -5], device="cuda")
    with pytest.raises(IndexError, match="host_indices holds -5"):
        pool.load(good, bad).synchronize()
    assert cache[:, 0].tolist() == [0, 1, 1, 1]

    pool.save(bad, good)
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="an earlier transfer failed: device_indices holds -5"):
        pool.save(good, good)
    pool.save(bad, good)
    with pytest.raises(IndexError, match="an earlier transfer failed"):
        pool.close()


def test_host_rows_may_have_gpu_indices():
    dst = torch.zeros(3, 2)
    kv.copy_rows(dst, torch.tensor([2], device="cuda"), torch.ones(1, 2), torch.tensor([0], device="cuda"))
    assert dst[:, 0].tolist() == [0, 0, 1]


def test_a_transfer_is_refused_inside_a_graph():
    cache, slots = torch.zeros(4, 8, device="cuda"), torch.arange(4, device="cuda")
    pool, graph = kv.HostPool([cache], slots=4), torch.cuda.CUDAGraph()
    pool.load(slots, slots)
    with torch.cuda.graph(graph):
        cache += 1
        with pytest.raises(ValueError, match="stream: it is capturing a graph"):
            pool.load(slots, slots)
    graph.replay()
    assert cache.all()
