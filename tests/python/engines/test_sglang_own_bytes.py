"""`LONGSHORE_SGLANG_PACKED` and `LONGSHORE_SGLANG_LAYOUT`: what they carry, and where they are refused."""

import ctypes
import logging

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.runtime_context import get_context

from longshore.integrations.sglang import counters

SLOTS = torch.arange(40, 56)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def packed(monkeypatch):
    monkeypatch.setenv("LONGSHORE_SGLANG_PACKED", "1")


@pytest.fixture(params=[("LONGSHORE_SGLANG_PACKED", "1"), ("LONGSHORE_SGLANG_LAYOUT", "page_major")], ids=str)
def setting(request, monkeypatch):
    monkeypatch.setenv(*request.param)
    return request.param[0]


@pytest.fixture(params=["SGLANG_HUGEPAGE_SIZE", "HSA_USERPTR_FOR_PAGED_MEM"])
def chosen_memory(request, monkeypatch):
    """The variable that chooses hugetlb pages or GTT, and each buffer that SGLang then allocates in that way."""
    allocate, buffers = common.alloc_mmap, []

    def record(dims, dtype):
        buffers.append(torch.zeros(dims, dtype=dtype, pin_memory=True) if is_gtt and has_gpu else allocate(dims, dtype))
        return buffers[-1]

    is_gtt, has_gpu = request.param == "HSA_USERPTR_FOR_PAGED_MEM", rig.DEVICE == "cuda"
    monkeypatch.setenv(request.param, "0" if is_gtt else "2MB")
    monkeypatch.setattr(common, "_is_hip", is_gtt)
    monkeypatch.setattr(common, "_alloc_hip_host_tensor" if is_gtt else "alloc_mmap", record)
    if not has_gpu:
        monkeypatch.setattr(common, "_cuda_host_register", lambda *_: None)
    return request.param, buffers


def build(kind="mha", layout="page_first", dtype=torch.bfloat16, page=4, **options):
    cache = torch.randn((2, 16, 64, 4, 32) if kind == "mha" else (1, 16, 64, 1, 576)).to(rig.DEVICE, dtype)
    return cache, rig.host_pool((rig.mha_info if kind == "mha" else rig.mla_info)(*cache, page), layout, 96, **options)


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct", "page_unified"])
@pytest.mark.parametrize("kind", ["mha", "mla"])
def test_every_bit_comes_back_and_the_counters_show_the_ratio(kind, layout, packed):
    cache, pool = build(kind, layout)
    cache[:, 0, 3] = rig.random_rows(*cache[:, 0, 3].shape)
    expected = cache.view(torch.int16).clone()
    expected[:, :, 32:48] = expected[:, :, :16]
    rig.save(pool, SLOTS, torch.arange(16))
    rig.load(pool, SLOTS, torch.arange(32, 48))
    assert torch.equal(cache.view(torch.int16), expected)
    for totals in counters(pool).values():
        assert 1.25 < totals.bytes / totals.link_bytes < 4 / 3
        assert f", {totals.bytes / totals.link_bytes:.2f} to 1 on the link" in str(totals)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("kind", ["mha", "mla"])
def test_a_page_major_pool_brings_back_whole_pages_and_parts(kind, dtype, monkeypatch, caplog):
    monkeypatch.setenv("LONGSHORE_SGLANG_LAYOUT", "page_major")
    with caplog.at_level(logging.INFO, "longshore"):
        cache, pool = build(kind, dtype=dtype)
    expected = cache.clone()
    expected[:, :, 33:47] = expected[:, :, 1:15]
    rig.save(pool, SLOTS, torch.arange(16))
    rig.load(pool, SLOTS[1:15], torch.arange(33, 47))
    assert torch.equal(cache, expected) and "pool: page_major" in caplog.text


def test_a_layout_that_is_not_understood_is_an_error(monkeypatch):
    monkeypatch.setenv("LONGSHORE_SGLANG_LAYOUT", "page_first")
    with pytest.raises(ValueError, match="LONGSHORE_SGLANG_LAYOUT: expected sglang or page_major"):
        build()


def test_a_cache_of_another_type_stays_plain(caplog, packed):
    cache, pool = build(dtype=torch.float16)
    rig.save(pool, SLOTS, torch.arange(16))
    assert torch.equal(pool.kv_buffer[:, SLOTS], cache[:, :, :16].transpose(1, 2).cpu())
    assert "only bfloat16 packs" in caplog.text


@pytest.mark.parametrize(
    ("argument", "reader"),
    [
        ({"hicache_storage_backend": "file"}, "the storage back end 'file'"),
        ({"disaggregation_decode_host_receive_threshold": 0.0}, "--disaggregation-decode-host-receive-threshold"),
    ],
)
def test_it_is_refused_where_something_else_reads_the_pool(argument, reader, setting):
    with get_context().override_server_args(**argument), pytest.raises(ValueError, match=f"{setting} .* {reader}"):
        build()


def test_the_pool_hands_out_no_bytes(setting):
    _, pool = build()
    for read in (lambda: pool.get_data_page(0), lambda: pool.get_page_buffer_meta(SLOTS)):
        with pytest.raises(ValueError, match="in SGLang's layout"):
            read()


def test_a_running_server_cannot_be_given_a_storage_back_end(setting):
    with pytest.raises(ValueError, match="cannot be used with a storage back end"):
        rig.HiCacheController.attach_storage_backend(None, "file")


@pytest.mark.parametrize(
    ("arguments", "reader"),
    [
        ({"enable_hierarchical_cache": True, "hicache_storage_backend": "file"}, "the storage back end 'file'"),
        (
            {"disaggregation_decode_enable_offload_kvcache": True, "hicache_storage_backend": "nixl"},
            "the storage back end 'nixl'",
        ),
        ({"disaggregation_decode_host_receive_threshold": 0.5}, "--disaggregation-decode-host-receive-threshold"),
    ],
)
def test_the_launcher_refuses_it_before_any_model_is_loaded(arguments, reader, setting):
    with pytest.raises(ValueError, match=f"{setting} .* {reader}"):
        rig.launch(**arguments)


def test_the_launcher_refuses_a_value_that_is_not_understood(setting, monkeypatch):
    monkeypatch.setenv(setting, "yes")
    with pytest.raises(ValueError, match=f"{setting}: expected"):
        rig.launch(enable_hierarchical_cache=True)


def test_the_launcher_refuses_nothing_that_works(setting, monkeypatch):
    rig.launch(enable_hierarchical_cache=True)
    rig.launch(hicache_storage_backend="file")  # There will be no host pool.
    monkeypatch.delenv(setting)
    rig.launch(enable_hierarchical_cache=True, hicache_storage_backend="file")


@pytest.mark.parametrize("page", [1, 4])
@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_unified"])
@pytest.mark.parametrize("kind", ["mha", "mla"])
def test_a_page_major_pool_lies_in_the_memory_that_was_chosen(kind, layout, page, chosen_memory, monkeypatch):
    monkeypatch.setenv("LONGSHORE_SGLANG_LAYOUT", "page_major")
    cache, pool = build(kind, layout, page=page, pin_memory=True)
    (memory,) = chosen_memory[1]
    expected = cache.clone()
    expected[:, :, 32:48] = cache[:, :, :16]
    rig.save(pool, SLOTS, torch.arange(16))
    rig.load(pool, SLOTS, torch.arange(32, 48))
    assert torch.equal(cache, expected)

    # (band of layers, page, layer in band, K or V, token in page, row), where only pages of one token have bands
    bands = 8 if page == 1 else 1
    saved = cache[:, :, :16].flatten(3).unflatten(2, (-1, page)).unflatten(1, (bands, -1)).permute(1, 3, 2, 0, 4, 5)
    assert torch.equal(memory.view(bands, -1, *saved.shape[2:])[:, 40 // page : 56 // page], saved.cpu())
    pool.destroy()


def test_a_page_major_pool_is_locked_as_sglangs_is(monkeypatch):
    monkeypatch.setenv("LONGSHORE_SGLANG_LAYOUT", "page_major")
    locked = []
    monkeypatch.setattr(common._libc(), "mlock", lambda address, size: locked.append((address.value, size.value)) or 0)
    cache, pool = build(pin_memory=True)
    cache.fill_(1)
    for slots in torch.arange(96).split(48):
        rig.save(pool, slots, torch.arange(48))
    (span,) = locked
    memory = torch.frombuffer(bytearray(ctypes.string_at(*span)), dtype=cache.dtype)
    assert (memory == 1).sum() == cache[:, :, 0].numel() * 96


def test_packing_is_refused_by_name_where_the_memory_was_chosen(packed, chosen_memory):
    for attempt in (lambda: rig.launch(enable_hierarchical_cache=True), lambda: build(pin_memory=True)):
        with pytest.raises(ValueError, match=f"LONGSHORE_SGLANG_PACKED cannot be used with {chosen_memory[0]}"):
            attempt()


def test_a_cache_that_packing_leaves_plain_gets_the_memory_that_was_chosen(packed, chosen_memory):
    rig.launch(enable_hierarchical_cache=True, kv_cache_dtype="fp8_e4m3")
    _, pool = build(dtype=torch.uint8, pin_memory=True)
    assert pool.kv_buffer is chosen_memory[1][0]
    pool.destroy()


def test_hugetlb_pages_that_are_switched_off_are_no_choice(packed, monkeypatch):
    monkeypatch.setenv("SGLANG_HUGEPAGE_SIZE", "2MB")
    monkeypatch.setenv("SGLANG_HUGEPAGE_MODE", "off")
    rig.launch(enable_hierarchical_cache=True)
    assert counters(build(pin_memory=True)[1]) is not None


def test_a_packed_pool_says_that_it_is_not_locked(packed, caplog):
    build(pin_memory=True)
    assert "does not mlock this packed pool" in caplog.text
