import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from longshore import jagged

EXAMPLE = [0, 0, 10, 15], [0, 2, 2, 3], [0, 2, 3, 5, 6, 6, 8], [7, 3, 7, 3, 9, 1, 4, 4]
RESULTS = [[1, 1, 1, 1, 1, 0], [0, 1, 2, 3, 4, 5, 5], [1, 3, 7, 9, 4], [2, 1, 2, 1, 3, 0, 4, 4]]
COUNTS, FEATURES = [1, 2, 2, 1, 2], [1, 0, 0, 1, 2]
MIXED_BASES = np.array([0, 1000, 1 << 50, (1 << 50) + 500])


def example(place, dtype=np.int64):
    return [place(np.array(values, dtype)) for values in EXAMPLE]


def lists(arrays):
    return [array.tolist() for array in arrays]


def mixed_batch(rng, ids=30_000):
    """A bitmap table, a hashed one, and a last one with ids past its end. Also the keys' inverse."""
    offsets = np.concatenate([[0], np.sort(rng.integers(0, ids, 3 * 64 - 1)), [ids]])
    indices = rng.integers(0, 1000, ids)
    indices[offsets[64] : offsets[128]] *= 1 << 39
    keys = indices + np.repeat(MIXED_BASES[:-1], np.diff(offsets[::64]))
    return offsets, indices, np.unique(keys, return_inverse=True)[1]


def on_gpu(*arrays):
    return [torch.from_numpy(array).cuda() for array in arrays]


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_results_are_of_the_kind_and_type_that_came_in(place, dtype):
    arrays = example(place, dtype)
    found = jagged.unique_indices(*arrays, return_counts=True, return_features=True)
    tables = jagged.hash_size_cumsum(*arrays[2:], 2)
    assert lists(found) == [*RESULTS, COUNTS, FEATURES]
    assert lists(tables) == [[0, 8, 18, 23], [0, 1, 2, 3]]
    assert {type(array) for array in found + tables} == {type(arrays[3])}
    assert [place.fetch(array).dtype for array in found + tables] == [dtype] * 3 + [np.int64] + [dtype] * 4
    assert lists(jagged.unique_indices(*arrays)) == RESULTS
    assert lists(jagged.unique_indices(*arrays, return_features=True)) == [*RESULTS, FEATURES]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_weights_and_counts(place, dtype):
    weights = place(np.arange(8.0) / 2)
    if place.name == "numpy":
        weights = weights.astype(pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype)
    else:
        weights = weights.to(getattr(torch, dtype))
    totals = place.fetch(jagged.acc_weights_and_counts(weights, place(np.array(RESULTS[3])), 5))
    assert totals.dtype == np.float32
    assert totals.tolist() == [[2.5, 1], [2, 2], [1, 2], [2, 1], [6.5, 2]]


def test_no_ids(place):
    arrays = [place(np.array(values, np.int64)) for values in ([0, 5], [0, 1], [0, 0, 0], [])]
    found = jagged.unique_indices(*arrays, return_counts=True)
    assert lists(found) == [[0, 0], [0, 0, 0], [], [], []]
    assert lists(jagged.hash_size_cumsum(*arrays[2:], 2)) == [[0, 0], [0, 1]]
    assert jagged.acc_weights_and_counts(place(np.zeros(0, np.float32)), found[3], 0).shape == (0, 2)


def test_no_samples(place):
    arrays = [place(np.array(values, np.int64)) for values in ([0, 5, 9], [0, 1, 2], [0], [])]
    assert lists(jagged.unique_indices(*arrays)) == [[], [0], [], []]


def test_a_batch_size_for_each_feature(place):
    arrays = [place(np.array(values)) for values in ([0, 10, 20], [0, 1, 2], [0, 1, 2, 3, 4], [1, 2, 3, 3])]
    deduplicator = jagged.Deduplicator(*arrays[:2])
    assert jagged.unique_indices(*arrays, batch_sizes=[3, 1])[2].tolist() == [1, 2, 3, 3]
    assert deduplicator.unique_indices(*arrays[2:], batch_sizes=np.array([1, 3]))[0].tolist() == [1, 1, 1, 0]
    assert deduplicator.enqueue(*arrays[2:], batch_sizes=(3, 1)).check() == 4
    for error, sizes in [(ValueError, [5, -1]), (ValueError, [3, 2]), (TypeError, [3.0, 1.0]), (TypeError, 2)]:
        with pytest.raises(error, match="batch_sizes: "):
            jagged.unique_indices(*arrays, batch_sizes=sizes)


def test_int32_offsets_with_int64_ids(place):
    bases, groups, _, indices = example(place)
    found = jagged.unique_indices(bases, groups, example(place, np.int32)[2], indices)
    assert lists(found) == RESULTS
    assert [place.fetch(array).dtype for array in found] == [np.int32, np.int32, np.int64, np.int64]


def test_a_mixed_batch_sorted_and_unsorted(place, rng):
    offsets, indices, inverse = mixed_batch(rng)
    arrays = [place(array) for array in (MIXED_BASES, np.arange(4), offsets, indices)]
    assert np.array_equal(place.fetch(jagged.unique_indices(*arrays)[3]), inverse)
    _, _, unique, reverse = map(place.fetch, jagged.unique_indices(*arrays, sorted=False))
    assert np.array_equal(unique[reverse], indices)
    assert len(unique) == len(set(zip(reverse, inverse, strict=True))) == inverse.max() + 1


def test_strided_inputs(place):
    arrays = [place(np.repeat(values, 3))[1::3] for values in EXAMPLE]
    assert lists(jagged.unique_indices(*arrays)) == RESULTS
    assert lists(jagged.hash_size_cumsum(*arrays[2:], 2))[0] == [0, 8, 18, 23]
    assert jagged.acc_weights_and_counts(place(np.ones(16))[::2], arrays[3], 10)[7].tolist() == [2, 2]


def test_reversed_unaligned_and_repeated_inputs():
    bases, groups, offsets, indices = map(np.array, EXAMPLE)
    unaligned = np.frombuffer(b"\0" + offsets.tobytes(), np.int64, offset=1)
    assert lists(jagged.unique_indices(bases, groups, unaligned, indices[::-1].copy()[::-1])) == RESULTS
    assert jagged.unique_indices(bases, groups, offsets, torch.tensor([4]).expand(8))[2].tolist() == [4, 4]


def test_bad_input_raises_and_the_next_call_works(place):
    bases, groups, offsets, indices = good = example(place)
    weights = place(np.ones(8, np.float32))
    unique, sizes, totals = jagged.unique_indices, jagged.hash_size_cumsum, jagged.acc_weights_and_counts
    for error, message, function, arguments in [
        (IndexError, "feature 1 has id 10, but its table has 10 rows", unique, (*good[:3], indices + 1)),
        (IndexError, "feature 1 has id -1, which is negative", sizes, (offsets, indices - 2, 2)),
        (IndexError, "reverse: entry 4 is 9, but there are 9", totals, (weights, indices, 9)),
        (ValueError, "offsets: it starts at 1", unique, (bases, groups, offsets + 1, indices)),
        (ValueError, "hash_size_offsets: it is int64, but", unique, (example(place, np.int32)[0], *good[1:])),
        (ValueError, "indices: expected one dimension", unique, (*good[:3], indices.reshape(2, 4))),
        (ValueError, "indices: expected int32 or int64", unique, (*good[:3], weights)),
        (ValueError, "weights: expected floats", totals, (indices, indices, 10)),
        (ValueError, "batch_size: it must be at least 1, not -1", sizes, (offsets, indices, -1)),
        (ValueError, "num_unique: .* too large", totals, (weights, indices, 1 << 70)),
        (TypeError, "batch_size: expected an int", sizes, (offsets, indices, 2.0)),
        (TypeError, "batch_size: expected an int", sizes, (offsets, indices, True)),
        (TypeError, "indices: its type, int16", unique, (*good[:3], place(np.zeros(8, np.int16)))),
        (TypeError, "offsets: expected a torch tensor", sizes, (EXAMPLE[2], indices, 2)),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments)
        assert lists(unique(*good)) == RESULTS
    with pytest.raises(TypeError, match="stream: expected"):
        unique(*good, stream=0)
    for option in ("sorted", "return_counts", "return_features"):
        with pytest.raises(TypeError, match=f"{option}: expected a bool"):
            unique(*good, **{option: None})


def test_an_array_that_is_too_long_is_refused_without_being_copied():
    script = """
import resource, numpy as np, pytest
from longshore import jagged
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)  # Too little for a copy.
short = np.arange(2)
for extra in (0, 1, 2**40):
    ints, floats = (np.broadcast_to(zero, 2**31 + extra) for zero in (np.int64(0), np.float32(0)))
    offsets = np.broadcast_to(np.int64(0), 2**31 + 1 + extra)
    for name, function, arguments in [
        ("hash_size_cumsum", jagged.unique_indices, (ints, ints, short, short)),
        ("hash_size_offsets", jagged.unique_indices, (short, ints, short, short)),
        ("offsets", jagged.unique_indices, (short, short, offsets, short)),
        ("indices", jagged.unique_indices, (short, short, short, ints)),
        ("hash_size_cumsum", jagged.Deduplicator, (ints, ints)),
        ("offsets", jagged.hash_size_cumsum, (offsets, short, 1)),
        ("indices", jagged.hash_size_cumsum, (short, ints, 1)),
        ("weights", jagged.acc_weights_and_counts, (floats, ints, 1)),
        ("reverse", jagged.acc_weights_and_counts, (np.ones(2), ints, 1)),
    ]:
        with pytest.raises(ValueError, match=f"^{name}: .* are too many"):
            function(*arguments)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_deduplicator_waits_or_leaves_its_verdict_on_the_device(place):
    bases, groups, offsets, indices = example(place)
    deduplicator = jagged.Deduplicator(bases, groups, max_ids=8)
    assert lists(deduplicator.unique_indices(offsets, indices, return_counts=True)) == [*RESULTS, COUNTS]

    found = deduplicator.enqueue(offsets, indices, return_features=True)
    assert found.check() == 5 and found.num_unique.tolist() == [5] and found.counts is None
    assert lists([found.lengths, found.offsets, found.reverse]) == [RESULTS[0], RESULTS[1], RESULTS[3]]
    assert lists([found.unique, found.features]) == [RESULTS[2] + [0] * 3, FEATURES + [-1] * 3]

    failed = deduplicator.enqueue(offsets, indices + 1)
    with pytest.raises(IndexError, match="feature 1 has id 10"):
        failed.check()
    assert failed.status[1] != 0 and failed.reverse.tolist() == [0] * 8


def test_threads_may_share_a_deduplicator(place, rng):
    deduplicator = jagged.Deduplicator(place(MIXED_BASES), place(np.arange(4)))

    def is_right(batch):
        return np.array_equal(place.fetch(deduplicator.unique_indices(*map(place, batch[:2]))[3]), batch[2])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, [mixed_batch(rng, 2000 * n) for n in range(1, 13)]))


def test_the_example_runs():
    script = Path(__file__).parents[2] / "examples" / "dedup_lookup.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0 and "The embeddings are the same." in result.stdout, result.stderr


def test_what_does_not_fit_in_memory_is_an_error_and_no_abort():
    script = """
import resource, numpy as np, pytest
from longshore import jagged, kv
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30),) * 2)
with pytest.raises(MemoryError, match="num_unique"):
    jagged.acc_weights_and_counts(np.ones(1, "f4"), np.array([0]), 200_000_000)
with pytest.raises(MemoryError, match="dst_indices"):
    slots = np.broadcast_to(np.int32(0), 2**30)
    kv.copy_rows(np.ones(1), slots, np.ones(1), slots)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_working_memory_that_is_refused_is_an_error_and_the_next_call_works():
    script = """
import os, resource, numpy as np, pytest
os.environ["RAYON_NUM_THREADS"] = "1"  # Each thread's heap has room set aside.
from longshore import jagged
def deduplicate(ids):
    return jagged.unique_indices(*np.int32([[0, 1], [0, 1], [0, len(ids)]]), ids)[2].tolist()
ids = np.arange(30_000_000, dtype=np.int32)
assert deduplicate(ids[:2]) == [0, 1]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 13 * len(ids),) * 2)  # The outputs take 12 bytes an id.
with pytest.raises(MemoryError, match="bytes of host memory"):
    deduplicate(ids)
assert deduplicate(ids[:2]) == [0, 1]
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_arrays_on_two_devices_are_refused():
    arrays = [torch.tensor(values) for values in EXAMPLE]
    with pytest.raises(ValueError, match="hash_size_cumsum: it is on cpu, but indices is on"):
        jagged.unique_indices(*arrays[:3], arrays[3].cuda())
    with pytest.raises(ValueError, match="stream: it is on cuda:0, but an array is on cpu"):
        jagged.unique_indices(*arrays, stream=torch.cuda.Stream())


@pytest.mark.gpu
def test_work_follows_what_is_queued_on_its_stream(rng):
    offsets, indices, inverse = mixed_batch(rng)
    bases, groups, offsets, final = on_gpu(MIXED_BASES, np.arange(4), offsets, indices)
    indices, side = torch.full_like(final, -1), torch.cuda.Stream()
    deduplicator = jagged.Deduplicator(bases, groups, max_ids=len(final))
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        indices.copy_(final)
    enqueued = deduplicator.enqueue(offsets, indices, stream=side)
    assert enqueued.check() == inverse.max() + 1
    reverse = jagged.unique_indices(bases, groups, offsets, indices, stream=side)[3]
    side.synchronize()
    assert np.array_equal(reverse.cpu(), inverse) and np.array_equal(enqueued.reverse.cpu(), inverse)


@pytest.mark.gpu
def test_a_graph_replays_on_new_batches_bad_ones_too(rng):
    bases, groups, offsets, indices = on_gpu(MIXED_BASES, np.arange(4), *mixed_batch(rng)[:2])
    deduplicator, graph = jagged.Deduplicator(bases, groups, max_ids=len(indices)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = deduplicator.enqueue(offsets, indices, return_counts=True)
    # The graph keeps the workspace that it was captured with.
    deduplicator.unique_indices(*on_gpu(*mixed_batch(rng, 100_000)[:2]))
    del deduplicator
    gc.collect()

    for _ in range(3):
        *batch, inverse = mixed_batch(rng)
        for array, values in zip((offsets, indices), on_gpu(*batch), strict=True):
            array.copy_(values)
        graph.replay()
        unique = found.check()
        assert np.array_equal(found.reverse.cpu(), inverse)
        assert np.array_equal(found.counts[:unique].cpu(), np.bincount(inverse))

        indices[-1] = -5
        graph.replay()
        with pytest.raises(IndexError, match="feature 2 has id -5"):
            found.check()


@pytest.mark.gpu
def test_a_capture_refuses_to_wait_or_to_grow_and_goes_on():
    arrays = on_gpu(*map(np.array, EXAMPLE))
    empty, ready = (jagged.Deduplicator(*arrays[:2], max_ids=ids) for ids in (0, 8))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(ValueError, match="this call waits"):
            jagged.unique_indices(*arrays)
        with pytest.raises(ValueError, match="max_ids"):
            empty.enqueue(*arrays[2:])
        found = ready.enqueue(*arrays[2:])
    graph.replay()
    assert found.check() == 5


@pytest.mark.gpu
def test_the_workspace_is_torchs_while_torch_holds_all_the_memory():
    script = """
import torch
from longshore import jagged
def batch(count):
    ids = torch.arange(count, device="cuda") % 1000 << 30
    return [*torch.tensor([[0, 1 << 50], [0, 1], [0, count]], device="cuda"), ids]
jagged.unique_indices(*batch(2000))  # Loads the kernels.
arrays = batch(8_000_000)
torch.empty(torch.cuda.mem_get_info()[0] - (64 << 20), dtype=torch.uint8, device="cuda")
lodger = torch.empty(100 << 20, dtype=torch.uint8, device="cuda")  # So that torch could not even give it back.
for _ in range(2):
    assert len(jagged.unique_indices(*arrays)[2]) == 1000
assert jagged.Deduplicator(*arrays[:2], max_ids=8_000_000).enqueue(*arrays[2:]).check() == 1000
"""
    subprocess.run([sys.executable, "-c", script], check=True)
