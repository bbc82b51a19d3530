"""What cannot work is refused at start-up: before the model loads, and again when vLLM makes the spec."""

import dataclasses
import subprocess
import sys

import pytest

pytest.importorskip("vllm", reason="`scripts/engines` installs it")

import vllm
import vllm_rig as rig
from vllm_server import DENSE, Engine, configure, offloading

from longshore.integrations.vllm import _worker

REFUSED = [
    ({"canonical_layout": True}, ValueError, "canonical_layout"),
    ({"packed": "true"}, TypeError, "packed: expected true or false"),
    ({"codec": "lossy3"}, ValueError, "codec.*lossy3"),
    ({"codec": ""}, ValueError, "codec"),
    ({"codec": 4}, TypeError, "codec: expected a str"),
    ({"codec": "lossy4", "packed": True}, ValueError, "codec: a pool cannot also be packed"),
    ({"block_quota": 0}, ValueError, "block_quota"),
    ({"block_quota": "4"}, TypeError, "block_quota"),
    ({"block_quota": True}, TypeError, "block_quota"),
]
FP8_CHECKPOINT = {
    "quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
}


@pytest.mark.parametrize(("extra", "error", "words"), REFUSED)
def test_a_bad_setting_is_refused_by_name(tmp_path, extra, error, words):
    with pytest.raises(error, match=words):
        rig.spec(4096, 4, rig.LONGSHORE | extra, canonical_layout="canonical_layout" in extra)
    with pytest.raises(error, match=words):
        configure(tmp_path, offloading(**extra))


@pytest.mark.parametrize(
    ("arguments", "dtype"),
    [
        ({"kv_cache_dtype": "fp8"}, "fp8"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "fp8_e5m2"),
        ({"model": FP8_CHECKPOINT}, "fp8"),
        ({"model": {"dtype": "float16"}}, "float16"),
    ],
)
def test_packing_another_dtype_is_refused_before_the_model_loads(tmp_path, arguments, dtype):
    configure(tmp_path, offloading(), **arguments)
    with pytest.raises(ValueError, match=f"only a bfloat16 cache packs, and this one is {dtype}"):
        configure(tmp_path, offloading(packed=True), **arguments)


def test_so_it_is_within_a_multi_connector(tmp_path):
    transfer = {
        **offloading({"connectors": [offloading({}), offloading(packed=True)]}),
        "kv_connector": "MultiConnector",
    }
    with pytest.raises(ValueError, match="only a bfloat16 cache packs"):
        configure(tmp_path, transfer, kv_cache_dtype="fp8")


def test_the_spec_refuses_a_dtype_that_the_model_chose_as_it_loaded():
    with pytest.raises(ValueError, match="only a bfloat16 cache packs, and this one is fp8_ds_mla"):
        rig.spec(4096, 4, {**rig.LONGSHORE, "packed": True}, dtype="fp8_ds_mla")


@pytest.mark.skipif(not hasattr(rig.base.OffloadingSpec, "extra_config_keys"), reason="this vLLM takes any key")
def test_vllm_takes_all_our_keys_and_a_misspelt_one_is_refused_before_the_model_loads(tmp_path):
    Engine(tmp_path, offloading(block_quota=2, packed=False, codec="exact", secondary_tiers=[]), [DENSE])
    with pytest.raises(ValueError, match=r"keys for LongshoreSpec: codex$"):
        configure(tmp_path, offloading(codex="exact", store_trigger="on_preemption"))


def test_a_server_that_does_not_name_the_spec_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.delattr(rig.base, "TransferResult")
    for transfer in (None, offloading({}, packed=True, secondary_tiers=[{"type": "fs"}])):
        configure(tmp_path, transfer, kv_cache_dtype="fp8")


def test_the_plug_in_loads_without_importing_vllm_or_torch():
    code = (
        "import sys, longshore.integrations.vllm as v; v._load_plugin(); assert not {'vllm', 'torch'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def no_create_worker(patch):
    patch.delattr(rig.cpu_spec.CPUOffloadingSpec, "create_worker")


def a_new_duty(patch):
    patch.setattr(_worker.Worker, "__abstractmethods__", frozenset({"cancel"}))


def a_new_argument(patch):
    patch.setattr(rig.base.OffloadingWorker, "wait", lambda self, job_ids, timeout=None: None)


def a_new_argument_of_the_models_wait(patch):
    wait = lambda self, job_ids, stream=None: None  # noqa: E731
    patch.setattr(rig.base.OffloadingWorker, "make_compute_wait", wait, raising=False)


def a_new_form_of_job(patch):
    for method in (rig.base.OffloadingWorker.submit_store, rig.base.OffloadingWorker.submit_load):
        annotations = {name: "Extents" for name in method.__annotations__}
        patch.setattr(method, "__annotations__", annotations)


def a_reordered_result(patch):
    fields = ["job_id", "success", "transfer_time", "transfer_size"]
    patch.setattr(rig.base, "TransferResult", dataclasses.make_dataclass("TransferResult", fields))


def renamed_chunks(patch):
    patch.setattr(rig.CPULoadStoreSpec, "__init__", lambda self, ids: setattr(self, "ids", ids))


def reordered_blocks(patch):
    create = rig.base.GPULoadStoreSpec.__init__
    patch.setattr(rig.base.GPULoadStoreSpec, "__init__", lambda self, ids, *rest: create(self, ids[::-1], *rest))


def reordered_addresses(patch):
    utils = pytest.importorskip("vllm.v1.kv_offload.pointer_utils", reason="this vLLM's jobs name blocks")
    resolve = utils.resolve_device_pointers

    def backwards(*arguments):
        pointers = resolve(*arguments)
        return dataclasses.replace(pointers, ptrs=pointers.ptrs[::-1].copy())

    patch.setattr(utils, "resolve_device_pointers", backwards)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (no_create_worker, "no attribute 'create_worker'"),
        (a_new_duty, "needs no other methods.*cancel"),
        (a_new_argument, "wait takes the arguments.*timeout"),
        (a_new_argument_of_the_models_wait, "make_compute_wait takes the arguments.*stream"),
        (a_new_form_of_job, "GPU side.*Extents"),
        (a_reordered_result, "TransferResult"),
        (renamed_chunks, "CPULoadStoreSpec.*block_ids"),
        (reordered_blocks, "blocks can be read"),
        (reordered_addresses, "blocks can be read from its DevicePointers"),
    ],
)
def test_a_vllm_that_does_not_fit_is_refused_with_the_cause(tmp_path, monkeypatch, change, words):
    rig.spec(4096, 4)
    change(monkeypatch)
    for start in (lambda: configure(tmp_path, offloading()), lambda: rig.spec(4096, 4)):
        with pytest.raises(RuntimeError, match=f"does not fit vLLM {vllm.__version__}.*{words}"):
            start()
