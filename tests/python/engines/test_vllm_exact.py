"""The codec `exact`: more chunks in the same bytes, every bit back, and none of a lossy code's refusals."""

import dataclasses
import logging

import pytest
import torch

pytest.importorskip("vllm", reason="`scripts/engines` installs it")

import vllm_rig as rig
from test_vllm_codes import CACHES, K_AND_V_PLANES, UNFIT, prompt
from test_vllm_tiers import scheduler_of, store
from vllm.config import ModelConfig
from vllm_layers import attention, recurrent
from vllm_server import DENSE, PAGE_BYTES, WINDOW, Engine, Server, configure, offloading

SIZE = 64 << 20
EXACT = offloading(codec="exact", cpu_bytes_to_use=SIZE)


@pytest.fixture
def log(tmp_path, caplog, monkeypatch):
    configure(tmp_path, None)  # The first one sets vLLM's logging up anew.
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm")
    return caplog


def chunks(engine):
    return scheduler_of(engine).connector_scheduler.manager._get_num_free_chunks()


def gain(folder, layers):
    return chunks(Engine(folder, EXACT, [layers])) / chunks(Engine(folder, offloading(cpu_bytes_to_use=SIZE), [layers]))


@pytest.mark.parametrize(
    "cache", ["narrow values, by head", "groups within a block", "MLA", "DeepSeek-V3.2", "an unmarked bf16 indexer"]
)
def test_a_host_hit_has_every_bit(tmp_path, cache):
    server = Server(tmp_path, EXACT, *CACHES[cache])
    assert server.serve(prompt(0)) == 0
    server.forget_gpu_cache()
    assert server.serve(prompt(0, 5)) == 64 and max(server.errors) == 0


def test_all_ranks_hold_more_chunks_within_the_budget_and_the_log_speaks_of_no_loss(tmp_path, log):
    engine = Engine(tmp_path, EXACT, [[attention(heads=16)] * 2], "LBHNC", 2)
    pools, plain = [own.connector.connector_worker.worker._pool for own in engine.workers], SIZE // (32 * PAGE_BYTES)
    assert {pool.slots for pool in pools} == {chunks(engine)} and chunks(engine) >= 1.39 * plain
    assert 0.99 * SIZE < sum(pool.nbytes for pool in pools) <= SIZE
    assert f"chunks where a plain pool holds {plain}" in log.text
    assert "precision" not in log.text and "shrinks only" not in log.text


def state_of(dtype):
    state = recurrent(PAGE_BYTES)
    return dataclasses.replace(state, spec=state.spec | {"dtypes": (dtype,)})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_recurrent_state_comes_back_whatever_its_bits(tmp_path, monkeypatch, dtype):
    with monkeypatch.context() as patch:
        patch.setattr(ModelConfig, "is_attention_free", True)
        configure(tmp_path, EXACT)
    (worker,) = Engine(tmp_path, EXACT, [[attention(), state_of(dtype)]]).workers
    state = worker.caches["layers.1.attn"].view(torch.uint8)
    state[1].random_(256)
    store(worker, [1], [0], [0, 1])
    driven = rig.Driven(worker.connector.connector_worker)
    rig.finish(driven, rig.load(driven, *rig.job([2], [0], [0, 1])))
    assert state[2].any() and state[2].equal(state[1])


@pytest.mark.parametrize(
    "layers",
    [DENSE, [attention(), state_of(torch.bfloat16)], [attention(), attention(128, 0, window=WINDOW)], [K_AND_V_PLANES]],
    ids=["keys and values", "recurrent state", "an indexer", "a back end's own layout"],
)
def test_bytes_that_are_bfloat16_in_every_layer_are_coded_whatever_they_mean(tmp_path, layers):
    assert gain(tmp_path, layers) > 1.35


@pytest.mark.parametrize(
    ("layers", "said"),
    [
        ([attention(), state_of(torch.float32)], "recurrent state"),
        (UNFIT["float8_e4m3fn keys and values .* in the same bytes"], "float8_e4m3fn keys and values"),
    ],
    ids=["float32 state", "fp8"],
)
def test_other_bytes_stay_plain_with_a_warning(tmp_path, log, layers, said):
    assert gain(tmp_path, layers) == pytest.approx(1, abs=0.01)
    assert f"and not those that hold {said}" in log.text


@pytest.mark.parametrize("dtype", ["float16", "fp8"])
def test_a_cache_of_another_type_is_refused_before_the_model_loads(dtype):
    with pytest.raises(ValueError, match=f"exact saves nothing on a cache of {dtype}"):
        rig.spec(4096, 4, {**rig.LONGSHORE, "codec": "exact"}, dtype=dtype)
