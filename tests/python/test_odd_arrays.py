"""Arrays that are strided in any way, that are not what they seem, or that change under a pool."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from longshore import kv


def random_view(rng, shape):
    """A larger shape, and a function that cuts a strided, permuted view of `shape` out of any array of it."""
    order = rng.permutation(len(shape))
    cuts = [slice(start := int(rng.integers(2)), start + n * (step := int(rng.integers(1, 3))), step) for n in shape]
    back = np.argsort(order).tolist()

    def view(array):
        return (array.permute(back) if isinstance(array, torch.Tensor) else array.transpose(back))[tuple(cuts)]

    return [cuts[axis].stop for axis in order], view


@pytest.mark.parametrize("seed", range(40))
def test_any_view_matches_plain_indexing(place, seed):
    rng = np.random.default_rng(seed)
    dtype = rng.choice([np.uint8, np.int16, np.float32, np.int64])
    row = rng.integers(1, 6, rng.integers(4)).tolist()
    (dst_shape, dst_view), (src_shape, src_view) = random_view(rng, [9, *row]), random_view(rng, [7, *row])
    expected, source = rng.integers(0, 100, dst_shape).astype(dtype), rng.integers(100, 200, src_shape).astype(dtype)
    to, of = rng.permutation(9)[:6], rng.integers(0, 7, 6).astype(np.int32)
    dst, src, to_list, of_list = ((place, place.host)[rng.integers(2)](a) for a in (expected, source, to, of))

    kv.copy_rows(dst_view(dst), to_list, src_view(src), of_list)

    dst_view(expected)[to] = src_view(source)[of]
    assert_array_equal(place.fetch(dst), expected)


@pytest.mark.parametrize("seed", range(60))
def test_a_pool_of_odd_numpy_arrays_writes_their_elements_alone(seed):
    rng = np.random.default_rng(seed)
    dtypes = ["?", ">i2", "c16", "S3", "U2", "M8[s]", "V5", "u1,>f4", [("a", "u2", (2, 3))]]

    def odd_view():
        dtype = np.dtype(dtypes[rng.integers(len(dtypes))])
        shape, cut = random_view(rng, [6, *rng.integers(1, 4, rng.integers(3)).tolist()])
        flips, start = [slice(None, None, rng.choice([1, -1])) for _ in shape], int(rng.integers(3))
        memory = rng.integers(0, 2, start + int(np.prod(shape)) * dtype.itemsize, np.uint8)
        return memory, lambda memory: cut(memory[start:].view(dtype).reshape(shape))[tuple(flips)]

    buffers = [odd_view() for _ in range(3)]
    expected = [memory.copy() for memory, _ in buffers]
    layout, slots = rng.choice(["page_first", "layer_first", "page_major"]), rng.permutation(6)
    with kv.HostPool([view(memory) for memory, view in buffers], 5, 2, layout) as pool:
        pool.save(slots[:3], [4, 0, 1])
        pool.load(slots[:2:-1], (4, 0, 1))
    for (memory, view), copy in zip(buffers, expected, strict=True):
        view(copy)[slots[:2:-1]] = view(copy)[slots[:3]]
        assert_array_equal(memory, copy)


def shrink_in_place(cache):
    """The allocator is likely to give the same address again."""
    size = cache.untyped_storage().nbytes()
    cache.untyped_storage().resize_(0)
    cache.untyped_storage().resize_(size // 4)


def become(change):
    return lambda cache: setattr(cache, "data", change(cache.data))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "change",
    [
        shrink_in_place,
        lambda cache: cache.untyped_storage().resize_(0),
        lambda cache: cache.untyped_storage().resize_(1 << 20),
        lambda cache: cache.set_(cache.clone()),
        lambda cache: torch.utils.swap_tensors(cache, cache.clone()),
        lambda cache: cache.resize_(2, 4),
        torch.Tensor.t_,
        become(torch.clone),
        become(lambda cache: cache.as_strided((4, 4), (8, 1))),
        become(lambda cache: cache.view(torch.int32)),
    ],
)
def test_a_tensor_that_has_changed_is_refused(device, change):
    cache = torch.zeros(8, 4, device=device)[:4].detach()
    pool = kv.HostPool([(torch.zeros_like(cache), cache)], slots=4)
    change(cache)
    for send in (pool.save, pool.load):
        with pytest.raises(ValueError, match=r"resized or moved .* \(layers\[0\]\[1\]\); make a new pool"):
            send([3], [3])


@pytest.mark.parametrize("dtype", [torch.bits8, torch.float8_e4m3fn, torch.bool])
def test_a_tensor_of_any_type_is_watched_on_either_side(dtype):
    cache, host = (torch.zeros(4, 4, dtype=torch.uint8).view(dtype) for _ in range(2))
    pool = kv.HostPool.over([cache], [host])
    pool.save([0], [0])
    host.t_()
    with pytest.raises(ValueError, match=r"\(host_layers\[0\]\)"):
        pool.save([0], [0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("is_view", "change"),
    [
        *[(is_view, lambda whole, _: whole.resize((2, 4), refcheck=False)) for is_view in (False, True)],
        (True, lambda _, cache: setattr(cache, "shape", (2, 8))),
        (True, lambda _, cache: setattr(cache, "strides", (64, 8))),
        (True, lambda _, cache: setattr(cache, "dtype", np.int64)),
        (True, lambda _, cache: cache.setflags(write=False)),
    ],
)
def test_a_numpy_array_that_has_changed_is_refused(is_view, change):
    whole = np.zeros((8, 4))
    cache = whole[:4] if is_view else whole
    pool = kv.HostPool([cache], slots=4)
    change(whole, cache)
    with pytest.raises(ValueError, match="make a new pool"):
        pool.load([3], [3])


def test_what_leaves_the_description_true_is_no_change():
    tensor, whole = torch.zeros(4, 4), np.zeros((8, 4), np.float32)
    pool = kv.HostPool([tensor, whole[:4]], slots=4)
    tensor.add_(1).requires_grad_()
    tensor.data = tensor.data[:]
    whole.resize((4, 8), refcheck=False)
    pool.save([0], [0])
    assert pool.host_layers[0][0].tolist() == [1] * 4


@pytest.mark.parametrize("size", [0, 100])
def test_a_tensor_that_reaches_past_its_storage_is_refused(size):
    view = torch.zeros(2, 4, 4)[1]
    view.untyped_storage().resize_(size)
    with pytest.raises(ValueError, match="dst: its storage is too small"):
        kv.copy_rows(view, [0], torch.ones(4, 4), [0])


@pytest.mark.parametrize("cut", [lambda a: a[4:], np.lib.stride_tricks.as_strided, lambda a: np.frombuffer(a.data)])
def test_a_numpy_view_whose_memory_is_gone_is_refused(cut):
    whole = np.zeros(64)
    view = cut(whole)
    pool = kv.HostPool([view], slots=1)
    whole.resize(2, refcheck=False)
    with pytest.raises(ValueError, match="make a new pool"):
        pool.load([9], [0])
    with pytest.raises(ValueError, match="dst: it lies outside the array that it is a view of"):
        kv.copy_rows(view, [9], np.ones(4), [0])


def test_a_tensor_that_has_become_its_conjugate_is_refused():
    cache = torch.zeros(4, dtype=torch.complex64)
    pool = kv.HostPool([cache], slots=1)
    cache.data = cache.conj()
    with pytest.raises(ValueError, match="make a new pool"):
        pool.save([0], [0])


def test_a_read_only_destination_is_refused():
    writable, frozen = np.zeros((1, 2)), np.zeros((1, 2))
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match=r"dst\[1\]: it is read-only"):
        kv.copy_rows([writable, frozen], [0], [np.ones((1, 2))] * 2, [0])
    assert not writable.any()


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize("fields", [["x", "z"], ["z", "x"], ["x"]])
def test_the_fields_in_a_views_gaps_are_never_written(align, fields):
    dtype = np.dtype([("x", "u1"), ("y", "u1"), ("z", "u2")], align=align)
    for dst in np.zeros(2, dtype), np.zeros(8, np.uint8).view(dtype):
        kv.copy_rows(dst[fields], [0], np.ones(2, dtype)[fields], [0])
        assert dst.tolist() == [(1, 0, "z" in fields), (0, 0, 0)]
    with pytest.raises(ValueError, match="the gaps between its fields may hold other data"):
        kv.HostPool([np.zeros(2, dtype)[fields]], 2)


def test_gaps_that_hold_nothing_do_no_harm():
    aligned, spaced = np.dtype("u1,u4", align=True), np.dtype(dict(names=["x"], formats=["u1"], itemsize=3))
    cache = [np.zeros(2, aligned), np.zeros(16, np.uint8).view(aligned), np.zeros(4, spaced)[::2]]
    with kv.HostPool(cache, 1) as pool:
        kv.copy_rows(pool.host_layers, [0], [np.ones(1, array.dtype) for array in cache], [0])
        pool.load([1], [0])
    assert [array[1].item() for array in cache] == [(1, 1), (1, 1), (1,)]


def test_autograd_hears_of_each_write_and_of_no_other():
    layers, weight = [torch.ones(2, 4), torch.ones(2, 4)], torch.ones(4, requires_grad=True)
    pool = kv.HostPool(layers, slots=2)
    tensors = [*layers, *pool.host_layers]

    def spoiled_by(write):
        losses, spoiled = [(weight * tensor).sum() for tensor in tensors], []
        write()
        for n, loss in enumerate(losses):
            try:
                loss.backward()
            except RuntimeError as error:
                assert "modified by an inplace operation" in str(error)
                spoiled.append(n)
        return spoiled

    assert spoiled_by(lambda: kv.copy_rows(layers[0], [0], layers[1], [1])) == [0]
    assert spoiled_by(lambda: pool.load([0], [0])) == [0, 1]
    assert spoiled_by(lambda: pool.load([0], [0], layers=[1])) == [1]
    assert spoiled_by(lambda: pool.save([0], [0], layers=[0])) == [2]
    assert spoiled_by(lambda: kv.HostPool.over(layers[:1], layers[1:]).save([0], [0])) == [1]


def test_an_inference_tensor_can_be_written():
    with torch.inference_mode():
        cache = torch.ones(2, 4)
    kv.HostPool([cache], slots=1).load([1], [0])
    assert cache[:, 0].tolist() == [1, 0]
