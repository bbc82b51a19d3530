"""`LONGSHORE_SGLANG_PACKED` and `LONGSHORE_SGLANG_LAYOUT`: what they carry, and where they are refused."""

import logging

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig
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


def build(kind="mha", layout="page_first", dtype=torch.bfloat16):
    cache = torch.randn((2, 16, 64, 4, 32) if kind == "mha" else (1, 16, 64, 1, 576)).to(rig.DEVICE, dtype)
    return cache, rig.host_pool((rig.mha_info if kind == "mha" else rig.mla_info)(*cache, 4), layout, 96)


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
        assert 1.25 < totals.bytes / totals.link_bytes < 4 / 3 and "packed 1." in str(totals)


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
