"""Secondary tiers under the spec: a restart on the same folder, and all that must then be a miss."""

import contextlib
import itertools
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("vllm", reason="`scripts/engines` installs it")

import vllm_rig as rig
from vllm.config import ModelConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.executor import Executor
from vllm.v1.kv_offload.tiering.manager import TieringOffloadingManager
from vllm_layers import attention, mla, recurrent
from vllm_server import DENSE, PAGE_BYTES, WINDOW, Engine, Server, configure, offloading

from longshore.integrations import _shared_memory

CODECS = [None, "lossy4"]
# In blocks of one row, the window's group has fewer bytes than the other.
UNEQUAL_GROUPS = [attention(), attention(), attention(window=WINDOW), attention(), attention(window=WINDOW)]


def prompt(first, blocks=4):
    return list(range(first, first + 16 * blocks + 1))


def tiered(folder, codec=None, **extra):
    disk = {"type": "fs", "root_dir": str(folder / "disk"), "n_read_threads": 1, "n_write_threads": 1}
    return offloading(**{"secondary_tiers": [disk], **({"codec": codec} if codec else {}), **extra})


@contextlib.contextmanager
def running(folder, codec=None, layers=DENSE, layout="LBHNC", **extra):
    server = Server(folder, tiered(folder, codec, **extra), layers, layout)
    try:
        yield server
    finally:
        server.scheduler.connector.shutdown()
        server.connector.shutdown()


def files(folder):
    return sorted((folder / "disk").rglob("*.bin"))


@pytest.mark.parametrize(
    ("codec", "error", "share"), [(None, 0, 1), ("lossy8", 0.015, 0.52), ("lossy5", 0.13, 0.33), ("lossy4", 0.23, 0.27)]
)
def test_a_restarted_server_hits_what_the_first_left_on_disk(tmp_path, codec, error, share):
    layers = [attention(heads=16)] * 2
    with running(tmp_path, codec, layers, blocks_per_chunk=2) as first:
        assert first.serve(prompt(0)) == 0
        first.forget_gpu_cache()
        assert first.serve(prompt(0)) == 64
        region = first.config.kv_transfer_config.kv_connector_extra_config["longshore_region"]
        assert f"/dev/shm/vllm_offload_{region}.mmap (deleted)" in Path("/proc/self/maps").read_text()
    assert sum(file.stat().st_size for file in files(tmp_path)) / (64 * PAGE_BYTES) == pytest.approx(share, abs=0.02)

    with running(tmp_path, codec, layers, blocks_per_chunk=2) as second:
        assert second.serve(prompt(0)) == 64
        assert second.metric("vllm:prompt_tokens_cached_by_source_total", source="disk").value == 64
        assert second.metric("vllm:longshore_held_tokens").value == 64
    assert second.errors == first.errors and error / 3 <= max(second.errors) <= error


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("layout", ["LBHNC", "BLHNC"])
def test_chunks_that_the_pool_has_lost_come_back_from_the_tier(tmp_path, codec, layout):
    with running(tmp_path, codec, UNEQUAL_GROUPS, layout, cpu_bytes_to_use=(40 if codec else 128) * 4096) as server:
        assert [server.serve(prompt(first)) for first in range(6)] == [0] * 6
        server.forget_gpu_cache()
        assert [server.serve(prompt(first)) for first in range(6)] == [64] * 6
        assert max(server.errors) < 0.2 and server.metric("vllm:kv_offload_tiering_read_bytes_total").value > 0


def flip_a_bit(file, other):
    data = bytearray(file.read_bytes())
    data[len(data) // 3] ^= 4
    file.write_bytes(data)


def put_another_chunk_in_its_place(file, other):
    file.write_bytes(other.read_bytes())


def zero_it(file, other):
    file.write_bytes(bytes(file.stat().st_size))


def cut_it_short(file, other):
    file.write_bytes(file.read_bytes()[:4096])


@pytest.mark.parametrize("codec", CODECS)
def test_a_damaged_chunk_is_a_miss_and_is_then_stored_again(tmp_path, codec):
    with running(tmp_path, codec) as server:
        server.serve(prompt(0, 2))
        earlier = files(tmp_path)
        server.serve(prompt(0, 3))
        (third,) = set(files(tmp_path)) - set(earlier)
        server.serve(prompt(0))
    sound = third.read_bytes()
    for damage in (flip_a_bit, put_another_chunk_in_its_place, zero_it, cut_it_short):
        damage(third, earlier[0])
        with running(tmp_path, codec) as server:
            assert server.serve(prompt(0)) == 32 and max(server.errors) < 0.2
        assert third.read_bytes() == sound


def test_a_tier_that_goes_on_offering_a_damaged_chunk_is_not_asked_for_ever(tmp_path, monkeypatch):
    with running(tmp_path) as server:
        server.serve(prompt(0))
    for file in files(tmp_path):
        zero_it(file, None)
    with running(tmp_path) as server, monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", lambda path: None)
        assert server.serve(prompt(0)) == 0


def test_a_load_that_finds_no_room_in_the_pool_is_a_miss_and_spares_the_files(tmp_path, monkeypatch):
    with running(tmp_path) as server:
        server.serve(prompt(0))
    with running(tmp_path) as server, monkeypatch.context() as patch:
        pool = server.scheduler.connector.connector_scheduler.manager.primary_tier
        patch.setattr(pool, "prepare_write", lambda *_, **__: None)
        patch.setattr(Path, "unlink", lambda path: pytest.fail(f"{path} is sound"))
        assert server.serve(prompt(0)) == 0
    with running(tmp_path) as server:
        assert server.serve(prompt(0)) == 64


def test_no_server_reads_the_chunks_of_another_code_or_layout(tmp_path):
    kinds = [(None, "LBHNC"), (None, "LBNHC"), ("lossy4", "LBHNC"), ("lossy4", "LBNHC"), ("lossy5", "LBHNC")]
    for codec, layout in kinds:
        with running(tmp_path, codec, layout=layout) as server:
            assert server.serve(prompt(0)) == 0
    folders = sorted((tmp_path / "disk").glob("*-longshore-*_r0"))
    assert len(folders) == len(kinds) and len(files(tmp_path)) == 4 * len(kinds)

    # Not even where a tier mixes them up.
    first, second = (folder for folder in folders if "lossy4" in folder.name)
    for old, new in ((first, tmp_path / "aside"), (second, first), (tmp_path / "aside", second)):
        old.rename(new)
    with running(tmp_path, "lossy4") as server:
        assert server.serve(prompt(0)) == 0


def test_the_name_under_which_chunks_are_stored_stays(tmp_path):
    with running(tmp_path, "lossy4") as server:
        (tier,) = server.scheduler.connector.connector_scheduler.manager.secondary_tiers
    assert tier.file_mapper.fields["model_name"] == f"{tmp_path}-longshore-lossy4-8d0069a07f63ec2a"


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("layout", ["LBHNC", "BLHNC"])
def test_a_stored_chunk_has_nothing_of_earlier_requests(tmp_path, codec, layout):
    """The second server has used all of its pool and of the GPU's blocks before."""
    stored = []
    for others in (0, 12):
        for file in files(tmp_path):
            file.unlink()
        with running(tmp_path, codec, UNEQUAL_GROUPS, layout, cpu_bytes_to_use=(40 if codec else 128) * 4096) as server:
            for first in range(others):
                server.serve(prompt(100 + first))
            earlier = files(tmp_path)
            server.serve(prompt(0))
        stored.append({file: file.read_bytes() for file in files(tmp_path) if file not in earlier})
    assert stored[0] and stored[0] == stored[1]


def scheduler_of(engine):
    return KVConnectorFactory.create_connector(engine.config, KVConnectorRole.SCHEDULER, engine.plan)


def store(worker, *job):
    driven = rig.Driven(worker.connector.connector_worker)
    rig.finish(driven, rig.store(driven, *rig.job(*job)))


@pytest.mark.parametrize("codec", CODECS)
def test_nor_has_a_chunk_of_which_only_the_end_is_stored(tmp_path, codec):
    engine = Engine(tmp_path, tiered(tmp_path, codec, blocks_per_chunk=4), [DENSE])
    scheduler, (worker,) = scheduler_of(engine), engine.workers
    rows = np.asarray(scheduler.connector_scheduler.manager.primary_tier.get_kv_memoryview())
    for cache in worker.caches.values():
        cache.normal_()
    store(worker, [1, 2, 3, 4], [0])
    for chunk in (0, 1):
        store(worker, [5], [chunk], [1], [3])
    assert rows[0].any() and np.array_equal(rows[0], rows[1])
    del rows
    scheduler.shutdown()


@pytest.mark.parametrize(
    ("stages", "tensor_ranks", "codec"),
    [([DENSE], 2, "lossy4"), ([[attention()], [attention()] * 3], 2, None), ([[mla()]], 2, "lossy5")],
    ids=["tensor ranks", "uneven stages", "one copy"],
)
def test_each_rank_has_its_own_page_of_a_chunk_and_all_are_verified(tmp_path, monkeypatch, stages, tensor_ranks, codec):
    monkeypatch.setattr(ModelConfig, "use_mla", is_shared := codec == "lossy5")
    monkeypatch.setenv("LONGSHORE_POOL_MEMORY", "driver")  # It does not reach vLLM's region.
    engine = Engine(tmp_path, tiered(tmp_path, codec), stages, "LBHNC", tensor_ranks)
    scheduler = scheduler_of(engine)
    manager = scheduler.connector_scheduler.manager
    rows = np.asarray(manager.primary_tier.get_kv_memoryview())
    assert isinstance(manager, TieringOffloadingManager) and (1 << 20) - rows[0].nbytes < rows.nbytes <= 1 << 20

    savers = engine.workers[:1] if is_shared else engine.workers
    for worker in savers:
        for cache in worker.caches.values():
            cache[1].normal_()
        store(worker, [1], [len(rows) - 1])
    for worker, saver in zip(engine.workers, itertools.cycle(savers)):
        driven = rig.Driven(worker.connector.connector_worker)
        rig.finish(driven, rig.load(driven, *rig.job([2], [len(rows) - 1])))
        for name, cache in worker.caches.items():
            saved = saver.caches[name][1].float()
            assert (cache[2] - saved).norm() <= (0.11 if codec else 0) * saved.norm()

    from longshore.integrations.vllm._tiers import Seals

    chunk = engine.workers[0].connector.connector_worker.spec._chunk
    seals = Seals(chunk, "model")
    assert len(chunk.formats) == len(savers)
    for pool in range(len(savers)):
        seals.seal(rows, [-1], [b"key"])
        assert seals.verify(rows, [-1], [b"key"]) == [True]
        chunk.pages(rows, pool)[-1, 0] ^= 1
        assert seals.verify(rows, [-1], [b"key"]) == [False]
    del rows
    scheduler.shutdown()


def test_recurrent_state_goes_to_a_plain_pools_tiers_whole(tmp_path):
    engine = Engine(tmp_path, tiered(tmp_path), [[attention(), recurrent(PAGE_BYTES)]])
    scheduler, (worker,) = scheduler_of(engine), engine.workers
    state = worker.caches["layers.1.attn"]
    state[1].random_(100)
    store(worker, [1], [0], [0, 1])
    driven = rig.Driven(worker.connector.connector_worker)
    rig.finish(driven, rig.load(driven, *rig.job([2], [0], [0, 1])))
    assert state[2].any() and state[2].equal(state[1])
    scheduler.shutdown()


def test_pools_with_overflow_are_refused_before_the_model_loads(tmp_path):
    with pytest.raises(ValueError, match=r"secondary_tiers: .* a packed pool keeps what does not fit a page elsewhere"):
        configure(tmp_path, tiered(tmp_path, packed=True))
    with pytest.raises(ValueError, match=r"secondary_tiers: .* exact keeps what does not fit a page elsewhere"):
        configure(tmp_path, tiered(tmp_path, "exact"))


def test_so_is_a_tier_that_vllm_does_not_have(tmp_path):
    with pytest.raises(ValueError, match="tape"):
        configure(tmp_path, offloading(secondary_tiers=[{"type": "tape"}]))


def test_so_is_a_vllm_whose_tiers_would_get_unsealed_chunks(tmp_path, monkeypatch):
    monkeypatch.delattr(TieringOffloadingManager, "_register_job")
    with pytest.raises(RuntimeError, match=r"does not fit vLLM .* registers each job of a tier"):
        configure(tmp_path, tiered(tmp_path))


def test_a_budget_with_no_room_for_a_chunk_is_refused(tmp_path):
    with pytest.raises(ValueError, match="cpu_bytes_to_use: the tiers need room for a chunk"):
        Engine(tmp_path, tiered(tmp_path, cpu_bytes_to_use=4096), [DENSE])


def test_so_is_a_region_that_rocm_could_not_pin_for_every_rank(tmp_path, monkeypatch):
    monkeypatch.setattr(_shared_memory, "rocm_limit", lambda: 3 << 19)
    with pytest.raises(ValueError, match=r"cpu_bytes_to_use: every rank pins .* each of 2 ranks"):
        Engine(tmp_path, tiered(tmp_path), [DENSE], "LBHNC", 2)


@pytest.mark.parametrize("hosts", [[socket.gethostname()], [socket.gethostname(), "another"]], ids=["launcher", "far"])
def test_workers_that_the_scheduler_shares_no_memory_with_are_refused(tmp_path, hosts):
    config = configure(tmp_path, tiered(tmp_path))
    config.parallel_config.world_size = 2
    with pytest.raises(ValueError, match="all its workers on its machine"):
        Executor.initialize_from_config(SimpleNamespace(vllm_config=config, collective_rpc=lambda *_: hosts), [])
