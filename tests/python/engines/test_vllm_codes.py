"""A pool with a codec: which bytes it changes, how many chunks all processes count on, and what is refused."""

import dataclasses
import logging
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm", reason="`scripts/engines` installs it")

import vllm
import vllm_rig as rig
from vllm.config import ModelConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.platforms import current_platform
from vllm.v1 import kv_cache_interface as kinds
from vllm.v1.executor import Executor
from vllm_layers import EXACT, attention, ds_mla, indexer, mla, quantised, recurrent
from vllm_server import DENSE, PAGE_BYTES, WINDOW, Engine, Server, configure, offloading

from longshore import kv

E4M3, E5M2, FNUZ = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz
LOSSY4 = offloading(codec="lossy4")
# The worst of thousands of heads lies between the usual error and a little over twice that.
ERRORS = {"lossy8": (0.005, 0.015), "lossy5": (0.045, 0.11), "lossy4": (0.09, 0.2)}
V32 = [indexer(cache_role=kinds.SparseCacheRole.INDEXER), ds_mla()] * 2
PER_TOKEN_SCALES = quantised("fp8_per_token_head", EXACT, state_content_bytes=136)
K_AND_V_PLANES = attention(num_head_slots=2, state_content_bytes=256)


def prompt(first, blocks=4):
    return list(range(first, first + 16 * blocks + 1))


def check_a_host_hit(server, codec="lossy4"):
    assert server.serve(prompt(0)) == 0
    server.forget_gpu_cache()
    assert server.serve(prompt(0, 5)) == 64
    least, most = ERRORS[codec]
    assert least < max(server.errors) < most


@pytest.mark.parametrize("codec", ERRORS)
def test_a_host_hit_comes_back_within_the_codes_error(tmp_path, codec):
    check_a_host_hit(Server(tmp_path, offloading(codec=codec, blocks_per_chunk=2)), codec)


CACHES = {
    "narrow values, by head": ([attention(80, 48)] * 2, "LBHNC"),
    "narrow values, by token": ([attention(80, 48)] * 2, "LBNHC"),
    "narrow values, layers within a block": ([attention(80, 48)] * 2, "BLNHC"),
    "narrow values, layers within a head": ([attention(80, 48)] * 2, "BHLNC"),
    "float16": ([attention(96, 96, dtype=torch.float16)], "LBHNC"),
    "padded": ([attention(80, 48, page_size_padded=8704)] * 2, "LBHNC"),
    "padded, layers within a block": ([attention(80, 48, page_size_padded=8704)] * 2, "BLHNC"),
    "groups with unlike heads": ([attention(96, 96), attention(64, 32, 4, window=WINDOW)] * 2, "LBHNC"),
    "groups within a block": ([attention(96, 96), attention(64, 32, 4, window=WINDOW)] * 2, "BLHNC"),
    "fp8": ([quantised("fp8", E4M3)], "LBHNC"),
    "e5m2": ([quantised("fp8_e5m2", E5M2, "FLASHINFER")], "LBHNC"),
    "MLA": ([mla()], "LBHNC"),
    "MLA in fp8": ([mla("fp8", [(512, E4M3), (64, E4M3)])], "LBHNC"),
    "DeepSeek-V3.2": (V32, "LBHNC"),
    "DeepSeek-V3.2, layers within a block": (V32, "BLHNC"),
    "an unmarked bf16 indexer": ([mla(), indexer(128, torch.bfloat16)], "BLHNC"),
    "beside per-token scales": ([attention(), PER_TOKEN_SCALES], "BLHNC"),
}


@pytest.mark.parametrize("cache", CACHES)
def test_each_key_and_value_is_coded_by_itself_and_all_else_is_exact(tmp_path, cache):
    check_a_host_hit(Server(tmp_path, LOSSY4, *CACHES[cache]))


@pytest.mark.skipif(vllm.__version__ < "0.35", reason="this vLLM cannot offload heads that lie apart")
def test_so_it_is_where_heads_lie_apart(tmp_path):
    check_a_host_hit(Server(tmp_path, LOSSY4, [attention(80, 48)] * 2, "LHBNC"))


def test_fp8_is_the_platforms(tmp_path, monkeypatch):
    monkeypatch.setattr(current_platform, "fp8_dtype", lambda: FNUZ)
    check_a_host_hit(Server(tmp_path, LOSSY4, [quantised("fp8", FNUZ)]))
    with pytest.raises(ValueError, match="nothing in this cache may be coded"):
        Server(tmp_path, LOSSY4, [ds_mla()])


def test_the_same_bytes_hold_more_tokens_and_the_operator_is_told(tmp_path, caplog, monkeypatch):
    configure(tmp_path, None)  # The first one sets vLLM's logging up anew.
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    size = 8 * 2 * PAGE_BYTES
    server = Server(tmp_path, offloading(codec="lossy4", cpu_bytes_to_use=size))
    for first in range(7):
        server.serve(prompt(first))
    server.forget_gpu_cache()
    assert [server.serve(prompt(first)) for first in range(7)] == [64] * 7

    room = server.metric("vllm:kv_offload_config_info").labels
    assert room["cpu_kv_cache_size_tokens"] == "480" and 0.99 * size < int(room["cpu_kv_cache_size_bytes"]) <= size
    assert server.metric("vllm:longshore_held_tokens").value == 7 * 64
    for words in ("lossy4 loses precision", "30 chunks where a plain pool holds 8", "lossy4, room for 480 tokens"):
        assert words in caplog.text


@pytest.mark.parametrize(
    ("stages", "tensor_ranks", "pools"),
    [
        ([DENSE], 2, 2),
        ([[attention()], [attention()] * 3], 2, 4),
        ([[ds_mla()], [*V32, indexer()]], 1, 2),
        ([V32], 2, 1),
    ],
    ids=["tensor ranks", "uneven stages", "stages that code unequally", "a shared pool"],
)
def test_all_ranks_hold_the_schedulers_chunks_within_the_budget(tmp_path, monkeypatch, stages, tensor_ranks, pools):
    monkeypatch.setattr(ModelConfig, "use_mla", pools == 1)
    size = 4 << 20
    engine = Engine(tmp_path, offloading(codec="lossy4", cpu_bytes_to_use=size), stages, "BLHNC", tensor_ranks)
    scheduler = KVConnectorFactory.create_connector(engine.config, KVConnectorRole.SCHEDULER, engine.plan)
    chunks = scheduler.connector_scheduler.manager._get_num_free_chunks()
    workers = [worker.connector.connector_worker for worker in engine.workers]
    assert {worker.spec.replicated_layout for worker in workers} == {pools == 1}
    assert {worker.worker._pool.slots for worker in workers} == {chunks}
    assert 0.97 * size < sum(worker.worker._pool.nbytes for worker in workers[:pools]) <= size


def test_a_worker_whose_pool_would_not_fit_pins_nothing(tmp_path, monkeypatch):
    slots_for = kv.HostPool.slots_for

    def fewer_for_a_real_cache(layers, *args, **options):
        return slots_for(layers, *args, **options) - isinstance(layers[0][0], torch.Tensor)

    monkeypatch.setattr(kv.HostPool, "slots_for", fewer_for_a_real_cache)
    monkeypatch.delattr(kv.HostPool, "__init__")
    with pytest.raises(RuntimeError, match=r"the scheduler counts on \d+ blocks, but this rank's 1048576 bytes"):
        Engine(tmp_path, LOSSY4, [DENSE])


def test_a_pool_too_small_for_one_chunk_holds_nothing(tmp_path):
    server = Server(tmp_path, offloading(codec="lossy4", cpu_bytes_to_use=1))
    server.serve(prompt(0))
    server.forget_gpu_cache()
    assert server.serve(prompt(0)) == 0


@pytest.mark.parametrize(
    ("codec", "dtype", "words"),
    [
        ("lossy4", "nvfp4", "this one is nvfp4"),
        ("lossy4", "fp8_per_token_head", "this one is fp8_per_token_head"),
        ("lossy8", "fp8", "lossy8 saves nothing on a cache of fp8"),
    ],
)
def test_a_dtype_that_gains_nothing_is_refused_before_the_model_loads(tmp_path, codec, dtype, words):
    with pytest.raises(ValueError, match=words):
        configure(tmp_path, offloading(codec=codec), kv_cache_dtype=dtype)
    with pytest.raises(ValueError, match=words):
        rig.spec(4096, 4, {**rig.LONGSHORE, "codec": codec}, dtype=dtype)


def test_so_is_a_model_with_recurrent_state(tmp_path, monkeypatch):
    monkeypatch.setattr(ModelConfig, "is_attention_free", True)
    configure(tmp_path, offloading())
    with pytest.raises(ValueError, match="this model has recurrent state"):
        configure(tmp_path, LOSSY4)


UNFIT = {
    r"recurrent state \(layers.1.attn\)": [attention(), recurrent(PAGE_BYTES)],
    "an indexer's keys or other state .* in the same bytes": [attention(), attention(128, 0, window=WINDOW)],
    "float8_e4m3fn keys and values .* in the same bytes": [
        attention(32, 32, window=WINDOW),
        quantised("fp8", E4M3),
    ],
    "it holds a layout of the attention back end's own": [K_AND_V_PLANES],
    "it holds values quantised as fp8_per_token_head": [PER_TOKEN_SCALES],
    "it holds fp8 of an uncertain type": [quantised("fp8_e5m2", E4M3, "TRITON_ATTN")],
    "it holds a layout of deepseek_v4's own": [mla(model_version="deepseek_v4")],
}


@pytest.mark.parametrize("words", UNFIT)
def test_a_cache_that_cannot_be_coded_is_refused_by_name(tmp_path, words):
    with pytest.raises(ValueError, match=f"codec: .*{words}"):
        Engine(tmp_path, LOSSY4, [UNFIT[words]])


def test_stages_that_cannot_see_each_other_are_refused(tmp_path):
    """Under an external launcher, each rank has an executor of its own."""
    engine = Engine(tmp_path, LOSSY4, [DENSE, DENSE])
    alone = SimpleNamespace(vllm_config=engine.config, collective_rpc=lambda *_: [{}])
    with pytest.raises(ValueError, match="pipeline stages cannot agree"):
        Executor.initialize_from_config(alone, [engine.workers[0].plan])


def test_without_the_plug_in_a_codec_is_refused():
    with pytest.raises(ValueError, match="VLLM_PLUGINS must allow longshore"):
        rig.spec(4096, 4, {**rig.LONGSHORE, "codec": "lossy4"})


def test_a_spawned_engine_shares_the_plan_though_it_configures_nothing():
    code = """
import sys, types, longshore.integrations.vllm as plugin
class Executor:
    def initialize_from_config(self, kv_cache_configs): ...
own = Executor.initialize_from_config
sys.modules["vllm.v1.executor.abstract"] = types.SimpleNamespace(Executor=Executor)
plugin._load_plugin(), plugin._load_plugin()
assert Executor.initialize_from_config.__wrapped__ is own
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def values_in_a_plane_of_their_own(patch):
    patch.setattr(kinds.AttentionSpec, "state_content_size_bytes", property(lambda spec: 2 * spec.head_size))


def pages_elsewhere(patch):
    create = kinds.create_kv_cache_views
    patch.setattr(kinds, "create_kv_cache_views", lambda *arguments: create(*arguments)[::-1])


def plans_by_another_way(patch):
    patch.setattr(Executor, "initialize_from_config", lambda self, plans, stages: None)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (values_in_a_plane_of_their_own, "each a key and a value"),
        (pages_elsewhere, "where its KVCacheTensor says"),
        (plans_by_another_way, "an Executor hands its workers"),
    ],
)
def test_a_vllm_whose_pages_differ_is_refused_a_codec_alone(tmp_path, monkeypatch, change, words):
    change(monkeypatch)
    configure(tmp_path, offloading())
    with pytest.raises(RuntimeError, match=f"does not fit vLLM.*{words}"):
        configure(tmp_path, LOSSY4)


def test_a_cache_that_is_not_as_planned_is_refused(tmp_path, monkeypatch):
    start = rig.OffloadingConnectorWorker._init_worker

    def reversed_tensors(self, caches):
        start(self, dataclasses.replace(caches, tensors=caches.tensors[::-1]))

    monkeypatch.setattr(rig.OffloadingConnectorWorker, "_init_worker", reversed_tensors)
    with pytest.raises(RuntimeError, match="a worker's cache is as its KVCacheConfig says"):
        Engine(tmp_path, LOSSY4, [V32])
