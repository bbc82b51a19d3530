"""Lossy pools under SGLang's storage back ends: a restart on the same folder, and all that must then be a miss."""

import contextlib
import importlib.util
import json
import socket
import subprocess
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig  # isort: skip
import sglang_models as models
import sglang_ranks as ranks
import sglang_storage as storage
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang_storage import stored
from test_sglang_codec import CODEC, Server

MODELS = {"dense": models.dense, "windowed": models.windowed, "indexed": partial(models.indexed, layers=2)}


@pytest.fixture(autouse=True)
def lossy4(monkeypatch):
    monkeypatch.setenv(CODEC, "lossy4")


@pytest.fixture
def folder(tmp_path):
    return {"file_storage_path": str(tmp_path)}


def files(tmp_path):
    return sorted(tmp_path.rglob("*.bin"))


@pytest.mark.parametrize("backend", ["file", "fast_file"])
@pytest.mark.parametrize("name", MODELS)
def test_after_a_restart_a_stored_page_loads_as_it_did_from_the_host(name, backend, folder):
    storage.check_a_restart(MODELS[name], backend, folder)


def test_each_code_has_files_of_its_own_and_a_plain_pool_has_sglangs(tmp_path, folder, monkeypatch):
    added = {}
    for codec in ("", "lossy8", "lossy5", "lossy4"):
        monkeypatch.setenv(CODEC, codec)
        earlier = files(tmp_path)
        with stored(models.dense, "file", folder) as model:
            assert model.fetch()[0] == [0]
            model.store()
        added[codec] = sum(file.stat().st_size for file in files(tmp_path) if file not in earlier)
    assert [size / added[""] for size in added.values()] == pytest.approx([1, 0.516, 0.329, 0.266], abs=0.002)
    assert {file.name[64:] for file in files(tmp_path)} >= {
        "_model-dtype_bfloat16_0_1.bin",
        "_model-dtype_bfloat16-longshore-lossy4-6e7165591662dfe8_0_1.bin",
    }

    monkeypatch.setenv(CODEC, "")
    with stored(models.dense, "file", folder, is_ours=False) as sglangs_own:
        assert sglangs_own.fetch()[0] == [3]


def test_so_has_a_cache_whose_heads_come_before_its_tokens(folder):
    with stored(models.dense, "file", folder) as model:
        model.store()
    with stored(partial(models.dense, kv_cache_layout="hnd"), "file", folder) as model:
        assert model.fetch()[0] == [0]


def test_a_model_that_no_codec_suits_stores_its_pages_as_without_one(folder, monkeypatch):
    with stored(partial(models.dense, torch.float32), "file", folder) as model:
        model.store()
    monkeypatch.setenv(CODEC, "")
    with stored(partial(models.dense, torch.float32), "file", folder) as model:
        assert model.fetch()[0] == [3]


@pytest.mark.parametrize("backend", ["file", "fast_file"])
@pytest.mark.parametrize(("pool", "pages"), [("_", [1, 0]), (".swa", [3, 1])], ids=["main", "window"])
def test_a_damaged_page_is_a_miss_and_is_then_stored_again(pool, pages, backend, tmp_path, folder, caplog):
    with stored(models.windowed, backend, folder) as model:
        model.store()
    first, second = (next(tmp_path.rglob(f"{key}{pool}*")) for key in model.keys[:2])
    sound = second.read_bytes()
    for damaged in (sound[:99] + bytes([sound[99] ^ 4]) + sound[100:], bytes(len(sound)), first.read_bytes()):
        second.write_bytes(damaged)
        with stored(models.windowed, backend, folder) as model:
            assert model.fetch()[0] == pages
        with stored(models.windowed, backend, folder) as model:
            model.store()
        assert second.read_bytes() == sound and "fail their checksums" in caplog.text


class Restartable(Server):
    """SGLang's own prefix tree decides what is stored and fetched."""

    def __init__(self):
        super().__init__("lossy4", False)

    def store(self, prompt):
        self.compute(prompt)
        while self.tree.ongoing_backup:
            self.tree.check_hicache_events()

    def fetch(self, prompt):
        request, key = CacheRequestHandle(str(prompt), 0), self._key(prompt)
        root = self.tree.match_prefix(ranks.MatchPrefixParams(key=key)).last_host_node
        self.tree.prefetch_from_storage(request, root, key.token_ids)
        while not self.tree.check_prefetch_progress(request):
            self.tree.check_hicache_events()
        return self.tree.pop_prefetch_loaded_tokens(request)


@contextlib.contextmanager
def serving(folder):
    extra = json.dumps({**folder, "prefetch_threshold": 1})
    arguments = {"hicache_storage_backend_extra_config": extra, "hicache_storage_prefetch_policy": "wait_complete"}
    with models.serving(hicache_storage_backend="file", **arguments), storage.alone():
        server = Restartable()
        storage.pin_only_with_a_gpu(server.tree.host_pool_group.entries)
        try:
            yield server
        finally:
            server.tree.cache_controller.detach_storage_backend()


def test_a_restarted_tree_counts_only_sound_pages_as_hits(tmp_path, folder):
    with serving(folder) as server:
        server.store(1)
        earlier = files(tmp_path)
        server.store(2)
    for file in set(files(tmp_path)) - set(earlier):
        if "indexer" not in file.name:
            file.write_bytes(file.read_bytes()[::-1])
    with serving(folder) as server:
        assert [server.fetch(prompt) for prompt in (1, 2, 3)] == [ranks.PROMPT_TOKENS, 0, 0]
        assert [server.hit(prompt) for prompt in (1, 2)] == [True, False]


@pytest.fixture
def mooncake(monkeypatch):
    """Its master, and a client that lends the memory, so that the pages outlive each model."""
    if importlib.util.find_spec("mooncake") is None:
        pytest.skip("it needs mooncake-transfer-engine-non-cuda")
    from mooncake import store

    for name in ("MC_TCP_BIND_ADDRESS", "MOONCAKE_LOCAL_HOSTNAME"):
        monkeypatch.setenv(name, "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, metrics_port = first.getsockname()[1], second.getsockname()[1]
    flags = [
        "--rpc_address=127.0.0.1",
        f"--rpc_port={port}",
        "--metrics_host=127.0.0.1",
        f"--metrics_port={metrics_port}",
    ]
    with subprocess.Popen([Path(store.__file__).with_name("mooncake_master"), *flags]) as master:
        try:
            while master.poll() is None:
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.05)
            lender, address = store.MooncakeDistributedStore(), f"127.0.0.1:{port}"
            assert lender.setup("127.0.0.1", "P2PHANDSHAKE", 64 << 20, 16 << 20, "tcp", "", address) == 0
            extra = {"master_server_address": address, "local_hostname": "127.0.0.1", "protocol": "tcp"}
            extra |= {"metadata_server": "P2PHANDSHAKE", "global_segment_size": 0}
            yield SimpleNamespace(lender=lender, extra=extra)
            lender.close()
        finally:
            master.kill()


# A server that starts with Mooncake has its plain pools pinned in a way that takes a GPU.
ATTACHED_LATER = {"hicache_storage_backend": None}


@pytest.mark.parametrize(("name", "arguments"), [("dense", {}), ("windowed", {}), ("indexed", ATTACHED_LATER)])
def test_pages_come_back_from_mooncake(name, arguments, mooncake):
    storage.check_a_restart(MODELS[name], "mooncake", mooncake.extra, **arguments)


def test_half_a_page_that_mooncake_has_wrong_or_short_is_a_miss(mooncake, monkeypatch):
    with stored(models.dense, "mooncake", mooncake.extra) as model:
        model.store()
        name = f"{model.controller.storage_config.model_name}_{model.keys[1]}_0_k"
    sound = mooncake.lender.get(name)
    for damaged in (sound[::-1], sound[:-16]):
        assert mooncake.lender.remove(name, force=True) == 0 and mooncake.lender.put(name, damaged) == 0
        with stored(models.dense, "mooncake", mooncake.extra) as model:
            assert model.fetch()[0] == [1]
    for other in ("", "lossy5"):
        monkeypatch.setenv(CODEC, other)
        with stored(models.dense, "mooncake", mooncake.extra, **ATTACHED_LATER) as model:
            assert model.fetch()[0] == [0]


@pytest.mark.parametrize(
    ("variables", "arguments", "said"),
    [
        ({}, {"hicache_storage_backend": "hf3fs"}, "'hf3fs': only file, .* are known to keep coded pages whole"),
        ({}, {"hicache_storage_key_scheme": "unified"}, "unified cuts a page by layers and heads"),
        ({CODEC: "exact"}, {}, "exact keeps what does not fit a page elsewhere"),
        ({CODEC: "", "LONGSHORE_SGLANG_PACKED": "1"}, {}, "what does not fit it is kept elsewhere"),
        ({"LONGSHORE_SGLANG_LAYOUT": "page_major"}, {}, "LONGSHORE_SGLANG_LAYOUT cannot be used with"),
        ({ranks.SHARED: "1"}, {}, f"{ranks.SHARED} cannot be used with"),
    ],
)
def test_the_launcher_refuses_and_so_does_a_running_server(variables, arguments, said, monkeypatch):
    arguments = {"hicache_storage_backend": "file", **arguments}
    rig.launch(enable_hierarchical_cache=True, hicache_storage_backend="file")
    for variable in variables.items():
        monkeypatch.setenv(*variable)
    with pytest.raises(ValueError, match=said):
        rig.launch(enable_hierarchical_cache=True, **arguments)
    with pytest.raises(ValueError, match=said), models.serving(**arguments):
        rig.HiCacheController.attach_storage_backend(None, arguments["hicache_storage_backend"])


def test_so_it_does_an_sglang_that_stores_in_another_way(monkeypatch):
    monkeypatch.setattr(rig.HiCacheController, "_generic_page_get", lambda self, keys: 0)
    rig.launch(enable_hierarchical_cache=True)
    with pytest.raises(ValueError, match=r"_generic_page_get takes \(self keys\)"):
        rig.launch(enable_hierarchical_cache=True, hicache_storage_backend="file")
