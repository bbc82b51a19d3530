"""Someone else's graph capture stays whole, whatever happens to Longshore's objects meanwhile."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import longshore
from longshore import jagged, kv

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def a_capture_that_must_stay_whole(mode="global"):
    count, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode=mode):
        count += 1
        yield
        count += 1
    graph.replay()
    assert count.item() == 2


def batch(ids):
    return [torch.tensor(values, device="cuda") for values in ([0, ids], [0, 1], [0, ids], range(ids))]


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_objects_may_be_made_closed_and_dropped(on_another_thread):
    cache, tables = torch.zeros(4, 1 << 18, device="cuda"), batch(8)[:2]

    def make():
        return [kv.HostPool([cache], 4), kv.HostPool([cache], 4), longshore.pinned_zeros((8,), cache)]

    things = [*make(), jagged.Deduplicator(*tables, 1000)]
    things.append(things[0].save([0, 1], [0, 1]))

    def tidy():
        things[1].close()
        things.clear()
        make()

    with ThreadPoolExecutor(1) as other, a_capture_that_must_stay_whole():
        other.submit(tidy).result() if on_another_thread else tidy()


def test_a_dedup_on_another_thread_may_grow_its_workspace():
    large, side = batch(1 << 20), torch.cuda.Stream()
    deduplicator = jagged.Deduplicator(*large[:2], 8)
    before = deduplicator.workspace_bytes
    # The stricter mode would forbid torch to allocate the outputs.
    with ThreadPoolExecutor(1) as other, a_capture_that_must_stay_whole("thread_local"):
        unique = other.submit(deduplicator.unique_indices, *large[2:], stream=side).result()[2]
    side.synchronize()
    assert deduplicator.workspace_bytes > before and torch.equal(unique, large[3])


def test_what_a_graph_cannot_hold_is_refused():
    cache, side = torch.zeros(4, 8, device="cuda"), torch.cuda.Stream()
    pool = kv.HostPool([cache], slots=4)
    ended = pool.load([0], [0])
    with a_capture_that_must_stay_whole():
        ended.wait_layer(0)
        with torch.cuda.stream(side):
            torch.cuda._sleep(500_000_000)
            under_way = pool.load([0], [0])
        for refused in (lambda: pool.load([0], [0]), lambda: under_way.wait_layer(0)):
            with pytest.raises(ValueError, match="stream: it is capturing a graph"):
                refused()
