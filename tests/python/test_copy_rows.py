import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from longshore import kv


def test_lists_may_differ_in_width_and_type(place, rng):
    sources = [rng.random((5, 3)), rng.integers(0, 9, (5, 2, 4), dtype=np.int8), rng.random(5), np.zeros((5, 0))]
    dst = [place(np.zeros_like(source)) for source in sources]
    transfer = kv.copy_rows(dst, np.arange(5)[::-1], tuple(map(place.host, sources)), place(np.arange(5)))
    transfer.synchronize()
    assert transfer.done() and transfer.bytes == 5 * (24 + 8 + 8) and transfer.seconds > 0
    for found, source in zip(dst, sources, strict=True):
        assert_array_equal(place.fetch(found), source[::-1])


@pytest.mark.parametrize("slots", [[2, 0], (2, 0), range(2, -1, -2), [np.int32(2), torch.tensor(0)]])
def test_indices_may_be_python_numbers(place, slots):
    dst = place(np.zeros(3))
    kv.copy_rows(dst, slots, place(np.array([7.0, 8.0])), [0, 1])
    kv.copy_rows(dst, [], dst, range(0))
    assert place.fetch(dst).tolist() == [8, 0, 7]


def test_entries_may_be_tuples_as_a_pool_has_them(place, rng):
    plain = rng.random((3, 4, 8))
    k, v, latent = map(place, plain)
    with kv.HostPool([(k, v), latent], slots=4) as pool:
        kv.copy_rows(pool.host_layers, [3], [(k, v), latent], [1])
        pool.load([0], [3])
    assert_array_equal([place.fetch(buffer)[0] for buffer in (k, v, latent)], plain[:, 1])


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64"])
def test_every_bit_of_any_dtype_is_kept(place, rng, name):
    bits = rng.integers(0, 256, (4, 64), dtype=np.uint8)
    dtype = getattr(ml_dtypes, name, name) if place.name == "numpy" else getattr(torch, name)
    dst = place(np.zeros_like(bits))
    kv.copy_rows(dst.view(dtype), np.arange(4), place.host(bits).view(dtype), np.array([3, 2, 1, 0]))
    assert_array_equal(place.fetch(dst), bits[::-1])


def test_the_first_axis_is_the_slot_even_if_another_is_as_long(place):
    source = np.arange(64).reshape(4, 4, 4)
    dst = place(np.zeros_like(source))
    kv.copy_rows(dst, np.array([0]), place(source), np.array([2]))
    assert_array_equal(place.fetch(dst), [source[2], *np.zeros((3, 4, 4))])


def test_numpy_and_torch_mix_and_strides_may_be_negative_or_zero():
    dst, source = torch.zeros(2, 3, 2, requires_grad=True), np.arange(6, dtype=np.float32).reshape(2, 3)[::-1, ::-1]
    kv.copy_rows(dst, torch.arange(2), np.broadcast_to(source[..., None], (2, 3, 2)), np.arange(2))
    assert dst.tolist() == [[[5, 5], [4, 4], [3, 3]], [[2, 2], [1, 1], [0, 0]]]


def test_empty_indices_do_nothing(place):
    dst, none = place(np.ones((3, 2))), place(np.zeros(0, np.int64))
    transfer = kv.copy_rows(dst, none, place.host(np.zeros((0, 2))), none)
    transfer.synchronize()
    assert transfer.bytes == 0 and place.fetch(dst).all()


def test_other_threads_run_while_a_call_works_or_waits(place):
    dst, slots, go, ran = place(np.zeros((64, 1 << 20), np.uint8)), np.arange(32), threading.Event(), threading.Event()
    other, interval = threading.Thread(target=lambda: go.wait() and ran.set()), sys.getswitchinterval()
    other.start()
    sys.setswitchinterval(1000)  # Now only a call that lets go of the GIL lets the other thread run.
    try:
        go.set()
        assert any(kv.copy_rows(dst, slots, dst, slots).synchronize() or ran.is_set() for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


ONE = np.array([0])
MISTAKES = [
    (dict(src=[]), ValueError, "dst: it has 1 buffers, but src has 0"),
    (dict(src=np.ones((4, 3, 2), np.float32)), ValueError, r"dst: its rows have shape \[2, 3\], but those of src"),
    (dict(src=np.ones((4, 2, 3), np.int32)), TypeError, "dst: it holds float32, but src holds int32"),
    (dict(src=[b"bytes"]), TypeError, r"src\[0\]: expected a torch tensor or a numpy array"),
    (dict(src=np.empty((4, 2, 3), object)), TypeError, "src: its elements .* are references"),
    (dict(src=torch.ones(4, 2, 3, device="meta")), TypeError, "src: tensors on meta"),
    (dict(src=torch.ones(4, 2, 3).to_sparse()), TypeError, "src: it is not a plain strided tensor"),
    (dict(src=np.float32(1)[...]), ValueError, "src: it has no axis"),
    (dict(src_indices=np.array([0, 1])), ValueError, "dst_indices: there are 1, but 2 src_indices"),
    (dict(src_indices=np.array([4])), IndexError, r"src_indices\[0\] is 4, but there are 4 slots"),
    (dict(dst_indices=np.array([-1])), IndexError, r"dst_indices\[0\] is -1"),
    (dict(dst_indices=np.array([0.0])), TypeError, "dst_indices: expected int32 or int64, found float64"),
    (dict(dst_indices=np.array([1], ">i4")), TypeError, "dst_indices: expected int32 or int64"),
    (dict(dst_indices=np.array([[0]])), ValueError, "dst_indices: expected one axis"),
    (dict(dst_indices=[True]), TypeError, r"dst_indices\[0\]: expected an int, found <class 'bool'>"),
    (dict(dst_indices=[0, 1.0]), TypeError, r"dst_indices\[1\]: expected an int, found <class 'float'>"),
    (dict(dst_indices=[[0]]), TypeError, r"dst_indices\[0\]: expected an int, found <class 'list'>"),
    (dict(dst_indices=[1 << 70]), IndexError, r"dst_indices\[0\] is 1180591620717411303424"),
    (dict(dst_indices=range(10**15)), ValueError, "dst_indices: there are 1000000000000000, but one call takes"),
    (dict(dst_indices={0}), TypeError, "dst_indices: expected a torch tensor"),
    (dict(src=[(np.ones(1), np.ones(1))]), ValueError, r"dst\[0\]: it has 1 buffers, but src\[0\] has 2"),
    (dict(block_quota=0), ValueError, "block_quota: it must be at least 1"),
    (dict(block_quota=-2), ValueError, "block_quota: it must be at least 1"),
    (dict(block_quota=1.5), TypeError, "block_quota: expected an int"),
    (dict(stream=7), TypeError, "stream: expected a torch.cuda.Stream"),
]


@pytest.mark.parametrize(("change", "error", "message"), MISTAKES)
def test_a_mistake_is_named_and_nothing_is_written(place, change, error, message):
    dst = place(np.zeros((4, 2, 3), np.float32))
    arguments = dict(dst=dst, dst_indices=ONE, src=place(np.ones((4, 2, 3), np.float32)), src_indices=ONE)
    with pytest.raises(error, match=message):
        kv.copy_rows(**arguments | change)
    assert not place.fetch(dst).any()
