"""What only a real GPU shows: order, lifetimes, and that nothing waits."""

import mmap
import subprocess
import sys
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
    pool = kv.HostPool(cache, slots=4096, page_slots=run, layout="page_major")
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


def test_wait_layer_orders_the_current_stream_alone(carrier):
    cache = random_cache(32, 4096, 4096)
    original, slots, side = torch.stack(cache), torch.arange(4096, device="cuda"), torch.cuda.Stream()
    pool = kv.HostPool(cache, slots=4096)
    pool.save(slots, slots)
    seen = [torch.empty_like(layer).copy_(layer.zero_()) for layer in cache]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        stall()
    transfer = pool.load(slots, torch.arange(4096), stream=side)
    assert transfer.carrier == carrier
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


@pytest.mark.parametrize("is_load", [True, False])
def test_a_small_copy_does_not_queue_behind_long_transfers(is_load, carrier):
    cache, slots = random_cache(32, 8192, 4096), torch.arange(8192)
    pool, side = kv.HostPool(cache, slots=8192, page_slots=64, layout="page_major"), torch.cuda.Stream()
    small = [torch.ones(1 << 16, device="cuda"), torch.ones(1 << 16).pin_memory()]
    torch.cuda.synchronize()
    transfers = [(pool.load if is_load else pool.save)(slots, slots, stream=side) for _ in range(8)]
    small[not is_load].copy_(small[is_load], non_blocking=True)
    torch.cuda.current_stream().synchronize()
    assert not transfers[-1].done()


def test_a_load_waits_neither_for_a_save_nor_for_another_streams_load():
    cache, slots = random_cache(8, 4096, 4096), torch.arange(4096)
    pool, held_up = kv.HostPool(cache, slots=4096, page_slots=64, layout="page_major"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(held_up):
        stall()
        saved = pool.save(slots[:1024], slots[:1024])
    loads = [pool.load(slots[1024:2048], slots[1024:2048])]
    loads[0].synchronize()
    loads += [pool.load(slots[2048:3072], slots[2048:3072], stream=held_up), pool.load(slots[3072:], slots[3072:])]
    loads[2].synchronize()
    assert not saved.done()
    assert [transfer.carrier for transfer in (saved, *loads)] == ["copy_engine"] * 3 + ["kernel"]


def test_with_little_memory_free_a_pool_works_by_the_kernel():
    script = """
import torch
from longshore import kv
cache, slots = torch.ones(1024, 4096, device="cuda"), torch.arange(1024)
hoard = torch.empty(torch.cuda.mem_get_info()[0] - (48 << 20), dtype=torch.uint8, device="cuda")
pool, free = kv.HostPool([cache], 1024), []
for _ in range(300):
    saved = pool.save(slots, slots)
    saved.synchronize()
    free.append(torch.cuda.mem_get_info()[0])
print(saved.carrier, len(set(free)), bool(pool.host_layers[0].all()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["kernel", "1", "True"]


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
