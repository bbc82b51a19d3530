"""An SGLang that is not as we assume: the plug-in says so at start-up, and SGLang's own code takes over."""

import inspect
import pkgutil
import re
from collections import namedtuple
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig  # isort: skip
import sglang_kernels
import sglang_pools as pools
from sglang.srt.mem_cache import l2_transfer
from sglang.srt.mem_cache.pool_host import base, mha, mla
from sglang.srt.plugins.hook_registry import HookRegistry

from longshore.integrations.sglang import _load_plugin, _sglang, counters

PRIVATE = [(cls, name) for cls, kind in _sglang.KINDS.items() for name in kind.attributes.split() if name[0] == "_"]


@pytest.fixture
def start(monkeypatch, caplog):
    """Loads the plug-in again. It returns whether that would hook anything, and the errors that it has logged."""

    def load():
        caplog.clear()
        with mock.patch.object(HookRegistry, "register") as register:
            _load_plugin()
        return register.called, "\n".join(record.message for record in caplog.records if record.levelname == "ERROR")

    monkeypatch.setenv("LONGSHORE_SGLANG", "1")
    return load


def rename(monkeypatch, cls, name):
    """In all the code of the class and its bases, as a release of SGLang would."""
    for owner in cls.__mro__:
        for function in map(inspect.unwrap, filter(inspect.isfunction, vars(owner).values())):
            names = tuple(f"{name}_v2" if old == name else old for old in function.__code__.co_names)
            monkeypatch.setattr(function, "__code__", function.__code__.replace(co_names=names))


def mla_pool():
    cache = rig.random_rows(3, 64, 1, 128)
    return cache, rig.host_pool(rig.mla_info(cache, 4), "page_first", 96)


def brings_rows_back(cache, pool):
    with rig.skipping_without_sgl_kernel(), sglang_kernels.on_the_cpu():
        rig.save(pool, torch.arange(8, 12), torch.arange(4))
        rig.load(pool, torch.arange(8, 12), torch.arange(4, 8))
    return torch.equal(rig.bytes_of(cache[:, :4]), rig.bytes_of(cache[:, 4:8]))


def test_this_sglang_fits(start):
    assert start() == (True, "")


def test_one_module_imports_sglang():
    files = Path(_sglang.__file__).parent.glob("*.py")
    importing = [file.name for file in files if re.search(r"(from|import) sglang|\"sglang\.", file.read_text())]
    assert importing == ["_sglang.py"]


@pytest.mark.parametrize(("cls", "name"), PRIVATE, ids=lambda value: getattr(value, "__name__", value))
def test_a_renamed_attribute_is_named_at_start_up(cls, name, start, monkeypatch):
    rename(monkeypatch, cls, name)
    is_hooked, errors = start()
    assert is_hooked and f"LONGSHORE IS OFF for {cls.__name__}" in errors and f"has no {name}" in errors


@pytest.mark.parametrize("name", ["_buffer_index_by_layer", "_host_layer_by_controller", "device_kv_buffers"])
def test_a_pool_with_a_renamed_attribute_works_as_sglangs_own_and_the_others_stay_ours(name, monkeypatch, caplog):
    rename(monkeypatch, mla.MLATokenToKVPoolHost, name)
    cache, pool = mla_pool()
    assert counters(pool) is None and brings_rows_back(cache, pool)
    assert f"leaves MLATokenToKVPoolHost to SGLang: MLATokenToKVPoolHost has no {name}" in caplog.text
    assert counters(pools.build("K only").pool) is not None


def test_a_pools_private_name_for_its_device_does_not_matter(start, monkeypatch):
    rename(monkeypatch, mla.MLATokenToKVPoolHost, "_transfer_device")
    cache, pool = mla_pool()
    assert start() == (True, "") and counters(pool) is not None and brings_rows_back(cache, pool)


@pytest.mark.parametrize(
    ("method", "replacement"),
    [
        ("load_to_device_per_layer_physical", lambda self, device_pool, host_indices, device_indices, layers: None),
        ("prepare_transfer_indices", lambda self, host_indices, device_indices, io_backend: None),
        ("__init__", lambda self, cache, layout, pin_memory: None),
    ],
)
def test_a_pool_whose_methods_have_changed_is_named_at_start_up(method, replacement, start, monkeypatch):
    monkeypatch.setattr(mla.MLATokenToKVPoolHost, method, replacement)
    _, errors = start()
    assert "OFF for MLATokenToKVPoolHost" in errors and method.replace("__init__", "takes no buffer_info") in errors


@pytest.mark.parametrize("hook", _sglang.TARGETS)
def test_without_any_one_target_it_hooks_nothing(hook, start, monkeypatch):
    owner, _, name = _sglang.TARGETS[hook][0][-1].rpartition(".")
    if name == "__init__":
        owner, _, name = owner.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    for holder in getattr(owner, "__mro__", [owner]):  # A base's method would do as well.
        if name in vars(holder):
            monkeypatch.delattr(holder, name)
    is_hooked, errors = start()
    assert not is_hooked and "LONGSHORE IS OFF" in errors and name in errors


@pytest.mark.parametrize(
    ("owner", "name", "said"),
    [
        (rig.common, "_mlock_host_buffer", "has no _mlock_host_buffer"),
        (rig.infos.MHABufferInfo, "transfer_buffers", "MHABufferInfo has no transfer_buffers"),
    ],
)
def test_without_something_that_it_reads_it_hooks_nothing(owner, name, said, start, monkeypatch):
    monkeypatch.delattr(owner, name)
    monkeypatch.setattr(owner, "__annotations__", {}, raising=False)
    is_hooked, errors = start()
    assert not is_hooked and said in errors


def test_if_the_engine_calls_another_method_of_the_pools_it_hooks_nothing(start, monkeypatch):
    rename(monkeypatch, rig.L2TransferEngine, "load_to_device_per_layer_physical")
    assert not start()[0]


def test_if_a_transfer_has_one_more_field_it_hooks_nothing(start, monkeypatch):
    monkeypatch.setattr(l2_transfer, "L2Transfer", namedtuple("L2Transfer", [*rig.L2Transfer._fields, "scales"]))
    is_hooked, errors = start()
    assert not is_hooked and "scales" in errors


def one_more_buffer(pool, buffer):
    rig.common.ALLOC_MEMORY_FUNCS[rig.DEVICE]((pool.size, 4), torch.uint8, "cpu", False, pool.allocator)
    return buffer


@pytest.mark.parametrize(
    ("change", "said", "is_packed"),
    [
        (one_more_buffer, "a host buffer of shape (96, 4)", False),
        (one_more_buffer, "a host buffer of shape (96, 4)", True),
        (lambda _, buffer: buffer.flatten(2), "its rows have shape", False),
    ],
    ids=["one more buffer", "one more buffer, packed", "other axes"],
)
def test_a_pool_that_proves_to_be_otherwise_is_built_again_as_sglangs(change, said, is_packed, monkeypatch, caplog):
    monkeypatch.setenv("LONGSHORE_SGLANG_PACKED", str(int(is_packed)))
    allocate = mla.MLATokenToKVPoolHost.init_kv_buffer
    monkeypatch.setattr(mla.MLATokenToKVPoolHost, "init_kv_buffer", lambda pool: change(pool, allocate(pool)))
    cache, pool = mla_pool()
    assert counters(pool) is None and said in caplog.text and "leaves MLATokenToKVPoolHost" in caplog.text
    assert hasattr(pool, "staging_buffer") and brings_rows_back(cache, pool)


def test_building_again_books_the_memory_once_and_repeats_no_collective(monkeypatch):
    allocate = mha.MHATokenToKVPoolHost.init_kv_buffer
    monkeypatch.setattr(mha.MHATokenToKVPoolHost, "init_kv_buffer", lambda pool: one_more_buffer(pool, allocate(pool)))
    monkeypatch.setattr(torch.distributed, "is_initialized", asked := mock.Mock(return_value=False))
    info, extent = rig.mha_info(*rig.random_rows(2, 3, 64, 4, 32), 4), {"start_layer": 0, "end_layer": 3}
    with base.host_memory_budget_scope(1_500_000):
        pool = mha.MHATokenToKVPoolHost(
            info, 0, 0.001, 4, "layer_first", pools.PIN, device_capacity_tokens=64, **extent
        )
    assert counters(pool) is None and asked.call_count == 1
    pool.destroy()


@pytest.mark.parametrize("setting", ["LONGSHORE_CARRIER", "LONGSHORE_BLOCK_QUOTA"])
def test_a_setting_that_is_not_understood_is_still_an_error(setting, monkeypatch):
    monkeypatch.setenv(setting, "fastest")
    with pytest.raises(ValueError, match=setting):
        mla_pool()


def test_sglangs_own_objection_to_a_pool_is_still_an_error():
    with pytest.raises(ValueError, match="Unsupported layout"):
        pools.build("K only", "page_head")
