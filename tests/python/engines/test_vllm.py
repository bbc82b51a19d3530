"""The spec as vLLM's factory makes it, and its worker as vLLM's connector drives it."""

import logging
import math
import os
import uuid
from unittest import mock

import pytest
import torch

pytest.importorskip("vllm", reason="`scripts/engines` installs it")

import vllm_rig as rig
from vllm.platforms import PlatformEnum

from longshore import kv
from longshore.integrations import _shared_memory

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BLOCKS = 48
PACKED = {**rig.LONGSHORE, "packed": True}

# Each tensor's page, and the bytes of it that each cache group uses.
SHAPES = {
    "plain": ([4096] * 3, None),
    "large pages": ([96 << 10] * 3, None),
    "padded": ([640] * 2, [{0: 576, 1: 576}]),
    "groups": ([1024, 1024, 512], [{0: 1024, 1: 1024, 2: 512}, {0: 1000, 1: 1000}, {2: 129}]),
    "a group with no layers here": ([256, 512], [{1: 512}, {}, {1: 500, 0: 256}]),
}


def random_pages(widths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(-128, 128, (BLOCKS, width), generator=generator).to(DEVICE, torch.int8) for width in widths]


def play(shape, per_chunk, extra):
    """Stores blocks 1 to 7 of each group's sequence and loads 3 to 5 elsewhere. The cache, and the jobs' bytes."""
    widths, groups = SHAPES[shape]
    tensors, count = random_pages(widths), len(groups or [0])
    worker = rig.worker(rig.caches(tensors, groups), 32, extra, per_chunk=per_chunk)
    order = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(1)).tolist()
    sources, targets = order[: 7 * count], order[7 * count : 10 * count]

    def chunks(position, size):
        own = sorted({block // per_chunk for block in range(position, position + size)})
        return [31 - 8 * group - chunk for group in range(count) for chunk in own]

    expected = [tensor.cpu().clone() for tensor in tensors]
    for n, group in enumerate(groups or [dict(enumerate(widths))]):
        for tensor, used in group.items():
            expected[tensor][targets[3 * n : 3 * n + 3], :used] = expected[tensor][
                sources[7 * n + 2 : 7 * n + 5], :used
            ]

    stored = rig.finish(worker, rig.store(worker, *rig.job(sources, chunks(1, 7), [7] * count, [1] * count)))
    loaded = rig.finish(worker, rig.load(worker, *rig.job(targets, chunks(3, 3), [3] * count, [3] * count)))
    worker.shutdown()
    assert all(torch.equal(tensor.cpu(), wanted) for tensor, wanted in zip(tensors, expected, strict=True))
    assert stored.transfer_time > 0 and loaded.transfer_time > 0
    return stored.transfer_size, loaded.transfer_size


@pytest.mark.parametrize("per_chunk", [1, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_load_brings_back_what_was_stored_and_nothing_else(shape, per_chunk, carrier):
    widths, groups = SHAPES[shape]
    block_bytes = sum(sum(group.values()) for group in groups) if groups else sum(widths)
    assert play(shape, per_chunk, rig.LONGSHORE) == (7 * block_bytes, 3 * block_bytes)


@pytest.mark.gpu
@pytest.mark.parametrize("per_chunk", [1, 4])
@pytest.mark.parametrize("shape", ["plain", "large pages", "padded", "groups"])
def test_vllms_own_worker_does_the_same(shape, per_chunk):
    assert play(shape, per_chunk, {}) == play(shape, per_chunk, rig.LONGSHORE)


@pytest.mark.parametrize("shape", SHAPES)
def test_packing_changes_no_bit(shape, carrier):
    assert play(shape, 4, PACKED) == play(shape, 4, rig.LONGSHORE)


def test_the_counters_show_the_ratio_of_packing():
    cache = torch.randn(BLOCKS, 4096, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.bfloat16)
    worker = rig.worker(rig.caches([cache.view(torch.int8)]), 4, PACKED)
    rig.finish(worker, rig.store(worker, *rig.job([0, 1], [3, 1])))
    rig.finish(worker, rig.load(worker, *rig.job([8, 9], [3, 1])))
    assert torch.equal(cache[8:10], cache[:2])
    assert all(1.25 < totals.bytes / totals.link_bytes < 4 / 3 for totals in worker.counters().values())


def test_a_group_may_have_no_blocks_in_a_job():
    (tensor,) = random_pages([256])
    worker, expected = rig.worker(rig.caches([tensor], [{0: 256}] * 2), 4, per_chunk=4), tensor.clone()
    expected[9] = expected[5]
    rig.finish(worker, rig.store(worker, *rig.job([5], [2], [0, 1], [3, 2])))
    assert rig.finish(worker, rig.load(worker, *rig.job([], [], [0, 0]))).transfer_size == 0
    rig.finish(worker, rig.load(worker, *rig.job([9], [2], [0, 1], [3, 2]), expedited=True))
    assert torch.equal(tensor, expected)


@pytest.mark.parametrize(
    ("blocks", "chunks", "error"),
    [
        ([BLOCKS], [0], IndexError),
        ([-1], [0], IndexError),
        ([0], [4], IndexError),
        ([0], [-1], IndexError),
        ([0], [0, 1], ValueError),
    ],
)
def test_a_bad_job_raises_and_is_never_reported_as_finished(blocks, chunks, error):
    for submit in (rig.store, rig.load):
        worker = rig.worker(rig.caches(random_pages([4096])), 4)
        with pytest.raises(error):
            submit(worker, *rig.job(blocks, chunks))
        assert worker.get_finished() == []


@pytest.mark.skipif(not hasattr(rig.base, "DevicePointers"), reason="this vLLM's jobs name blocks, not addresses")
@pytest.mark.parametrize(("shift", "error"), [(1, ValueError), (-4096, IndexError), (BLOCKS * 4096, IndexError)])
def test_an_address_that_is_no_block_of_the_cache_is_refused(shift, error):
    from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

    caches, (gpu, host) = rig.caches(random_pages([4096])), rig.job([0], [0])
    pointers = resolve_device_pointers(gpu, caches)
    pointers.ptrs[0] = int(pointers.ptrs[0]) + shift
    with pytest.raises(error):
        rig.worker(caches, 4).submit_load(0, host, pointers)


def test_a_failed_store_spares_the_next_load_and_reaches_vllm_as_an_error(monkeypatch):
    (tensor,) = random_pages([4096])
    worker = rig.worker(rig.caches([tensor]), 4)
    rig.finish(worker, rig.store(worker, *rig.job([0], [0])))
    failed = mock.Mock(seconds=None, bytes=4096, link_bytes=4096)
    failed.done.side_effect = failed.synchronize.side_effect = RuntimeError("the GPU failed")
    monkeypatch.setattr(kv.HostPool, "save", lambda *_: failed)
    store = rig.store(worker, *rig.job([1], [1]))
    failed.seconds = 1.0

    worker.wait({rig.load(worker, *rig.job([2], [0]))})
    assert torch.equal(tensor[2], tensor[0]) and worker.counters()["load"].transfers == 1
    for ask in (lambda: worker.connector.get_finished(set()), lambda: worker.wait({store})):
        with pytest.raises(RuntimeError, match="the GPU failed"):
            ask()


def test_the_log_and_the_counters_show_it_at_work(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    worker = rig.worker(rig.caches(random_pages([1 << 16])), 160, {**rig.LONGSHORE, "block_quota": 7})
    assert "160 chunks, 0.01 GB pinned in" in caplog.text and "block quota 7, room for 2560 tokens" in caplog.text
    for blocks in ([1, 2], [3]):
        rig.finish(worker, rig.store(worker, *rig.job(blocks, blocks)))
    totals = worker.counters()
    assert (totals["save"].transfers, totals["save"].bytes, totals["load"].transfers) == (2, 3 << 16, 0)
    worker.shutdown()
    assert "saved 2 transfers" in caplog.text


@pytest.mark.gpu
def test_jobs_wait_for_the_model_and_for_their_own_queue_only():
    (tensor,) = random_pages([4096])
    worker, model = rig.worker(rig.caches([tensor]), 4), torch.cuda.Stream()
    tensor[1].fill_(0)  # The first launch of a kernel waits for the whole GPU.
    rig.finish(worker, rig.store(worker, *rig.job([0], [0])))
    with torch.cuda.stream(model):
        torch.cuda._sleep(500_000_000)
        tensor[1].fill_(7)
        tensor[2].fill_(0)
        held = [rig.store(worker, *rig.job([1], [1])), rig.load(worker, *rig.job([2], [0]))]
    held.append(rig.load(worker, *rig.job([3], [0])))

    rig.finish(worker, rig.load(worker, *rig.job([4], [0]), expedited=True))
    worker.wait(set(held))
    assert [result.job_id for result in worker.get_finished()] == held
    rig.finish(worker, rig.load(worker, *rig.job([5], [1])))
    assert all(torch.equal(tensor[block], tensor[0]) for block in (2, 3, 4)) and (tensor[5] == 7).all()


@pytest.mark.parametrize("extra", [rig.LONGSHORE, PACKED], ids=["plain", "packed"])
def test_the_model_overwrites_a_flushed_stores_blocks_only_after_it(extra, carrier):
    (tensor,) = random_pages([1 << 20])
    worker, original = rig.worker(rig.caches([tensor]), BLOCKS, extra), tensor.clone()
    everything = rig.job(range(BLOCKS), range(BLOCKS))
    tensor.fill_(1).copy_(original)  # The first launch of a kernel waits for the whole GPU.
    if DEVICE == "cuda":
        with torch.cuda.stream(worker._stores.stream):
            torch.cuda._sleep(500_000_000)
    flushed = rig.flush(worker, *everything)
    tensor.fill_(1)
    rig.finish(worker, flushed)
    rig.finish(worker, rig.load(worker, *everything))
    assert torch.equal(tensor, original)


def test_the_models_stream_is_told_to_wait_for_the_queues_of_unfinished_jobs(monkeypatch):
    worker, model = rig.worker(rig.caches(random_pages([4096])), 4), mock.Mock()
    monkeypatch.setattr(kv.HostPool, "save", lambda *_: mock.Mock(seconds=None, done=lambda: False))
    worker.wait({ended := rig.load(worker, *rig.job([2], [0]))})
    running = rig.store(worker, *rig.job([1], [1]))
    for queue in worker._queues:
        queue.stream = mock.Mock()
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: model)
    worker.make_compute_wait({ended, running + 1})
    model.wait_stream.assert_not_called()
    worker.make_compute_wait({ended, running})
    model.wait_stream.assert_called_once_with(worker._stores.stream)


@pytest.mark.gpu
def test_the_model_waits_for_the_named_jobs_only_and_the_host_for_none():
    (tensor,) = random_pages([4096])
    worker, model = rig.worker(rig.caches([tensor]), 4), torch.cuda.current_stream()
    worker.wait({ended := rig.store(worker, *rig.job([0], [0]))})
    with torch.cuda.stream(worker._stores.stream):
        torch.cuda._sleep(2_000_000_000)
    held, load = rig.store(worker, *rig.job([1], [1])), rig.load(worker, *rig.job([2], [0]))
    worker.make_compute_wait({ended, load})
    model.synchronize()
    worker.make_compute_wait({held})
    assert not model.query() and {result.job_id for result in worker.get_finished()} == {ended, load}
    model.synchronize()
    assert [result.job_id for result in worker.get_finished()] == [held]


@pytest.mark.skipif(not hasattr(rig.config.OffloadingConfig, "default_num_blocks"), reason="this vLLM needs the bytes")
@pytest.mark.parametrize("per_chunk", [1, 4])
def test_a_pool_of_vllms_default_size_takes_no_more_where_ranks_cannot_share_it(monkeypatch, per_chunk):
    def chunks(block_bytes, extra=rig.LONGSHORE, **options):
        return rig.spec(block_bytes, 0, extra, per_chunk, ranks=2, default_num_blocks=158, **options).num_chunks

    wanted = math.ceil(158 / per_chunk)
    assert chunks(5000) == chunks(5000, replicated_layout=True) == chunks(5000, {}) == wanted
    monkeypatch.setenv("LONGSHORE_POOL_MEMORY", "driver")
    assert chunks(4096, replicated_layout=True) == wanted // 2


def test_ranks_with_different_data_keep_apart():
    engine_id, tensors = uuid.uuid4().hex, [random_pages([4096], seed)[0] for seed in range(2)]
    workers = [rig.worker(rig.caches([tensors[n]]), 4, rank=n, ranks=2, engine_id=engine_id) for n in range(2)]
    for worker in workers:
        rig.finish(worker, rig.store(worker, *rig.job([0], [3])))
    for worker, tensor in zip(workers, tensors, strict=True):
        rig.finish(worker, rig.load(worker, *rig.job([1], [3])))
        assert torch.equal(tensor[1], tensor[0])


def test_ranks_share_on_rocm_too(monkeypatch):
    monkeypatch.setattr(rig.current_platform, "_enum", PlatformEnum.ROCM)
    assert not rig.spec(4096, 4, {}, ranks=2, replicated_layout=True).replicated_layout
    assert rig.spec(4096, 4, ranks=2, replicated_layout=True).replicated_layout


def test_past_rocms_limit_each_rank_gets_its_share_and_stores_for_itself(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "hip", "7.2")
    limit = _shared_memory.rocm_limit()
    assert 0 < limit < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 15 / 16
    most = limit // 4 // 4096
    assert rig.spec(4096, most, ranks=4, replicated_layout=True).num_chunks == most and "ROCm" not in caplog.text
    spec = rig.spec(4096, most + 4, ranks=4, replicated_layout=True)
    assert (spec.replicated_layout, spec.num_chunks) == (False, most // 4 + 1)
    assert "in full for each of 4 ranks" in caplog.text

    monkeypatch.setattr(_shared_memory, "rocm_limit", lambda: 4096)
    (tensor,) = random_pages([4096])
    worker = rig.worker(rig.caches([tensor]), 8, rank=1, ranks=2, replicated_layout=True)
    rig.finish(worker, rig.store(worker, *rig.job([0], [3])))
    rig.finish(worker, rig.load(worker, *rig.job([1], [3])))
    assert torch.equal(tensor[1], tensor[0])


def test_ranks_share_whatever_the_size_where_rocms_limit_is_lifted(monkeypatch, tmp_path):
    (parameter := tmp_path / "no_system_mem_limit").write_text("Y\n")
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(_shared_memory, "_IS_LIFTED", parameter)
    assert rig.spec(4096, 1 << 40, ranks=2, replicated_layout=True).replicated_layout


def test_ranks_do_not_share_the_drivers_memory_and_must_all_agree_on_that(monkeypatch):
    monkeypatch.setenv("LONGSHORE_POOL_MEMORY", "driver")
    spec = rig.spec(4096, 4, rank=1, ranks=2, replicated_layout=True)
    assert not spec.replicated_layout
    monkeypatch.setattr("longshore.integrations.vllm._engine.classes.from_first_rank", lambda _: "it shares")
    with pytest.raises(RuntimeError, match="only some of the hosts can share"):
        spec.create_worker(rig.caches(random_pages([4096])))


def run_rank(rank, meeting_place):
    """One of two ranks of an MLA model, driven by vLLM's connector, which has only rank 0 store."""
    from vllm.distributed import parallel_state

    torch.distributed.init_process_group("gloo", f"file://{meeting_place}", rank=rank, world_size=2)
    group = parallel_state.GroupCoordinator([[0, 1]], 0, "gloo", use_device_communicator=False)
    parallel_state._TP = parallel_state._PP = group

    (tensor,), (original,) = random_pages([4096], seed=rank), random_pages([4096], seed=0)
    worker = rig.worker(rig.caches([tensor]), 4, rank=rank, ranks=2, engine_id="the same", replicated_layout=True)
    for submit, blocks in ((rig.store, [5, 6]), (rig.load, [8, 9])):
        submit(worker, *rig.job(blocks, [3, 1]))
        while not worker.connector.build_connector_worker_meta():
            worker.connector.get_finished(set())
        group.barrier()
    assert torch.equal(tensor[8:10], original[5:7])
    assert worker.counters()["save"].transfers == (rank == 0)
    worker.connector.shutdown()


def test_a_rank_loads_what_only_rank_0_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "ranks",), nprocs=2)
