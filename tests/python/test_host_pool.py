import gc
import logging

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import longshore
from longshore import kv

LAYOUTS = ["page_first", "layer_first", "page_major"]


def buffers(layers):
    return [buffer for layer in layers for buffer in (layer if isinstance(layer, tuple) else [layer])]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_slots_come_back_and_the_views_show_them(place, rng, layout, carrier):
    shapes = [((2, 12), np.float16), ((2, 8), np.float16), ((), np.uint8), ((3,), np.int64), ((0,), np.int16)]
    plain = [rng.integers(1, 99, (10, *row)).astype(dtype) for row, dtype in shapes]
    k, v, *others = map(place, plain)
    layers = [(k, v), *others]
    device, host, elsewhere = np.array([7, 2, 3]), np.array([0, 19, 5]), np.array([0, 1, 9])

    with kv.HostPool(layers, slots=20, layout=layout) as pool:
        pool.save(place(device), host).synchronize()
        assert [type(layer) for layer in pool.host_layers] == [type(layer) for layer in layers]
        for view, original in zip(buffers(pool.host_layers), plain, strict=True):
            expected = np.zeros((20, *original.shape[1:]), original.dtype)
            expected[host] = original[device]
            assert_array_equal(place.fetch(view), expected, strict=True)

        loaded = pool.load(place(elsewhere), host, layers=[3, 0, 1])
        assert loaded.carrier == (carrier if place.name == "cuda" else "cpu")
    for n, (found, expected) in enumerate(zip(buffers(layers), plain, strict=True)):
        if n != 3:
            expected[elsewhere] = expected[device]
        assert_array_equal(place.fetch(found), expected)


def test_a_page_major_pool_shows_its_pages(place, rng, carrier):
    plain = rng.integers(1, 99, (3, 10, 2, 8)).astype(np.int16)
    pool, host = kv.HostPool([*map(place, plain)], 10, page_slots=4, layout="page_major"), np.array([4, 5, 6, 7, 9])
    pool.save(np.arange(5), host).synchronize()
    expected = np.zeros((3, 12, 2, 8), np.int16)
    expected[:, host] = plain[:, :5]
    assert_array_equal([place.fetch(view) for view in pool.host_layers], expected.reshape(3, 3, 4, 2, 8))
    assert (pool.slots, pool.nbytes) == (10, expected.nbytes)


@pytest.mark.parametrize("paged", [False, True])
def test_a_pool_over_the_callers_memory_writes_its_rows_alone(place, rng, carrier, paged):
    plain = rng.integers(1, 99, (2, 6, 8)).astype(np.int32)
    layers = [*map(place, plain)]
    memory = longshore.pinned_zeros((3, 2, 4, 9) if paged else (12, 2, 9), like=layers[0])
    assert longshore.memory_kind(memory) == ("pinned" if torch.cuda.is_initialized() else "host")
    memory += 7
    host_layers, host = [memory[:, 0, ..., :8], memory[:, 1, ..., :8]], np.array([4, 5, 6, 7, 1])
    with kv.HostPool.over(layers, host_layers, block_quota=3) as pool:
        assert (pool.slots, pool.nbytes, pool.block_quota) == (12, 12 * 64, 3)
        assert pool.host_layers[1] is host_layers[1]
        pool.save(place(np.arange(5)), host)
        pool.load(np.array([5]), np.array([1]))
    expected = np.full((2, 12, 9), 7)
    expected[:, host, :8] = plain[:, :5]
    assert_array_equal(place.fetch(memory).swapaxes(0, 1).reshape(2, 12, 9), expected)
    assert_array_equal([place.fetch(layer)[5] for layer in layers], plain[:, 4])


@pytest.mark.parametrize(
    ("host_layers", "error", "message"),
    [
        (np.zeros((1, 4, 8)), TypeError, "host_layers: expected a list"),
        ([], ValueError, "host_layers: it does not have one array for each"),
        ([np.zeros((4, 8), np.int64)], TypeError, r"host_layers\[0\]: it holds int64"),
        ([np.zeros((4, 2, 4))], ValueError, r"host_layers\[0\]: its rows have shape \[4\]"),
        ([np.broadcast_to(np.zeros(8), (4, 8))], ValueError, r"host_layers\[0\]: it is read-only"),
    ],
)
def test_host_layers_that_do_not_match_are_refused(host_layers, error, message):
    with pytest.raises(error, match=message):
        kv.HostPool.over([np.zeros((4, 8))], host_layers)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_slots_for_fills_a_budget(layout):
    layers, options = [np.zeros((2, 328), np.float16)] * 9, dict(page_slots=4, layout=layout)
    slots = kv.HostPool.slots_for(layers, 10**6, **options)
    assert kv.HostPool(layers, slots, **options).nbytes <= 10**6 < kv.HostPool(layers, slots + 4, **options).nbytes
    assert kv.HostPool.slots_for(layers, 100, **options) == 0
    with pytest.raises(ValueError, match="nbytes: it must be at least 0"):
        kv.HostPool.slots_for(layers, -1)


@pytest.mark.parametrize(
    ("shape", "like", "error", "message"),
    [
        ((2, -1), np.zeros(1), ValueError, "shape: it has a negative length"),
        ((1 << 50,), np.zeros(1), ValueError, "shape: .* GiB of host memory are needed"),
        ((1 << 50, 1 << 50), np.zeros(1), ValueError, "shape: .* is too large"),
        ((2,), np.float32, TypeError, "like: expected a torch tensor"),
    ],
)
def test_bad_pinned_memory_is_refused(shape, like, error, message):
    with pytest.raises(error, match=message):
        longshore.pinned_zeros(shape, like)


def test_what_is_written_through_a_view_is_loaded(place):
    cache = place(np.zeros((2, 4, 3), np.float32)).swapaxes(1, 2)
    pool = kv.HostPool([cache], slots=3)
    pool.host_layers[0][2, 1] = 5
    pool.load(np.array([1]), np.array([2]))
    assert place.fetch(cache)[1].tolist() == [[0] * 4, [5] * 4, [0] * 4]


def test_a_view_outlives_its_pool(place):
    pool = kv.HostPool([place(np.full((1, 1 << 20), 3, np.uint8))], slots=4)
    pool.save(np.array([0]), np.array([2]))
    row = pool.host_layers[0][2]
    pool.close()
    pool.close()
    for use in (lambda: pool.host_layers, lambda: pool.load(np.array([0]), np.array([0]))):
        with pytest.raises(ValueError, match="the pool is closed"):
            use()
    pool = None
    gc.collect()
    assert (row == 3).all()


def test_bf16_views_have_the_layers_type():
    cache = torch.randn(4, 2, 8).bfloat16()
    pool = kv.HostPool([cache], slots=4)
    pool.save(torch.arange(4), torch.arange(4))
    assert pool.host_layers[0].dtype == torch.bfloat16 and torch.equal(pool.host_layers[0], cache)


def test_a_packed_pool_packs_bf16_alone_and_keeps_every_bit(place, rng, carrier):
    bits = rng.uniform(1, 9, (3, 6, 2, 64)).astype(ml_dtypes.bfloat16).view(np.int16)
    bits[0, 1, 0, :5] = [0, -(2**15), 1, 0x7F80, 0x7FC1]  # zeros, a denormal, infinity, a NaN with a payload
    k, v, other = cache = [place(buffer) for buffer in bits]
    bf16 = ml_dtypes.bfloat16 if place.name == "numpy" else torch.bfloat16
    with pytest.warns(UserWarning, match=r"1 of 3 buffers will not be packed; layers\[1\] holds int16") as warned:
        pool = kv.HostPool([(k.view(bf16), v.view(bf16)), other], slots=9, packed=True)
    assert [warning.filename for warning in warned] == [__file__]
    with pool:
        saved = pool.save(place(np.array([0, 1])), np.array([8, 3]))
        pool.load(np.array([5, 4, 3]), place(np.array([8, 3, 0]))).synchronize()
        assert (saved.bytes, saved.link_bytes) == (2 * 768, 2 * (4 * 97 + 256) + 32)
        with pytest.raises(ValueError, match="a packed pool has no host_layers"):
            _ = pool.host_layers
    bits[:, [5, 4]], bits[:, 3] = bits[:, [0, 1]], 0
    assert_array_equal([place.fetch(buffer) for buffer in cache], bits)


def test_pinning_is_logged(caplog):
    with caplog.at_level(logging.INFO, "longshore"):
        kv.HostPool([np.zeros((1, 1 << 20), np.uint8)], slots=512).close()
    assert "pinned 0.5 of 0.5 GiB" in caplog.text


def test_layers_may_share_a_buffer_or_have_one_with_no_rows(place, rng, carrier):
    plain = rng.integers(1, 99, (4, 6, 64)).astype(np.int16)
    *latents, indexer = map(place, plain)
    layers = [(latents[0], indexer), (latents[1], indexer[:0]), (latents[2], indexer[:])]
    with kv.HostPool(layers, slots=8, page_slots=2, layout="page_major") as pool:
        assert (pool.nbytes, pool.save([0, 1], [4, 5]).bytes) == (8 * 4 * 128, 2 * 4 * 128)
        assert [tuple(layer[1].shape) for layer in pool.host_layers] == [(4, 2, 64), (0, 64), (4, 2, 64)]
        assert_array_equal(place.fetch(pool.host_layers[2][1])[2], plain[3, :2])
        pool.load([2, 3], [4, 5], layers=[2]).wait_layer(2)
    plain[2:, 2:4] = plain[2:, :2]
    assert_array_equal([place.fetch(buffer) for buffer in (*latents, indexer)], plain)


@pytest.mark.parametrize("mask", [list, np.array, torch.tensor])
def test_a_mask_is_not_read_as_layers_numbers(mask):
    pool, one = kv.HostPool([np.ones((4, 2))] * 3, slots=4), np.array([0])
    with pytest.raises(TypeError, match=r"layers: expected a layer's number, found .*False"):
        pool.save(one, one, layers=mask([False, False, True]))


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_a_quantized_tensor_is_refused():
    with pytest.raises(TypeError, match=r"layers\[0\]: it is quantized"):
        kv.HostPool([torch.quantize_per_tensor(torch.ones(4, 2), 0.1, 0, torch.quint8)], slots=4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(layers=[]), ValueError, "layers: there are no buffers"),
        (dict(layers=np.zeros((4, 4))), TypeError, "layers: expected a list"),
        (dict(layers=[(np.zeros(4), None)]), TypeError, r"layers\[0\]\[1\]: expected a torch tensor"),
        (dict(layers=[np.zeros(4), np.zeros(5)]), ValueError, r"layers\[1\]: it has 5 slots, but layers\[0\] has 4"),
        (dict(layers=[np.broadcast_to(np.zeros(1), 4)]), ValueError, r"layers\[0\]: it is read-only"),
        (dict(layout="page_head"), ValueError, "layout: expected"),
        (dict(layout=None), TypeError, "layout: expected"),
        (dict(carrier="both"), ValueError, "carrier: expected"),
        (dict(carrier=1), TypeError, "carrier: expected a str"),
        (dict(packed="yes"), TypeError, "packed: expected a bool"),
        (dict(block_quota=0), ValueError, "block_quota: it must be at least 1"),
        (dict(page_slots=0), ValueError, "page_slots: it must be at least 1"),
        (dict(slots=-1), ValueError, "slots: it must be at least 1"),
        (dict(slots=1e6), TypeError, "slots: expected an int"),
        (dict(slots=10**12), ValueError, "slots: .* GiB of host memory are needed"),
        (dict(slots=10**30), ValueError, "slots: .* is too large"),
    ],
)
def test_a_bad_pool_is_refused(place, change, error, message):
    with pytest.raises(error, match=message):
        kv.HostPool(**dict(layers=[place(np.zeros((4, 8)))], slots=4) | change)


def test_bad_layer_numbers_are_refused(place):
    pool, one = kv.HostPool([place(np.zeros((4, 8)))] * 2, slots=4), np.array([0])
    for layers, error in [([2], IndexError), ([-1], IndexError), (range(10**15), IndexError), (1, TypeError)]:
        with pytest.raises(error, match="layers"):
            pool.load(one, one, layers=layers)
    transfer = pool.load(one, one, layers=[1])
    transfer.wait_layer(1)
    with pytest.raises(IndexError, match="layer: 0 is not part of this transfer"):
        transfer.wait_layer(0)
