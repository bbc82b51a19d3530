"""`LONGSHORE_SGLANG_CODEC`: more tokens in the same bytes, which bytes it may change, and where it is refused."""

import os
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig  # isort: skip
import sglang_models as models
import sglang_pools as pools
import sglang_ranks as ranks
from sglang.srt.mem_cache import memory_pool
from sglang_models import BF16, FP8
from sglang_ranks import SHARED

from longshore.integrations.sglang import counters

CODEC = "LONGSHORE_SGLANG_CODEC"
# As docs/codes.md has them.
ERRORS = {"lossy8": 0.006, "lossy5": 0.05, "lossy4": 0.09}
GAINS = {"lossy8": 1.94, "lossy5": 3.04, "lossy4": 3.76}


@pytest.fixture
def lossy4(monkeypatch):
    monkeypatch.setenv(CODEC, "lossy4")


def is_coded(loaded, computed, codec):
    """Changed, but by little more than the code's error. Rounding the result to fp8 adds to that."""
    error = (loaded.float() - computed.float()).norm() / computed.float().norm()
    return 0 < error < 1.25 * ERRORS[codec] + (0.02 if loaded.itemsize == 1 else 0)


def sizes(name, codec, **arguments):
    """Each pool's slots, and the bytes of all."""
    with mock.patch.dict(os.environ, {CODEC: codec, SHARED: "0"}), models.model(name, **arguments) as model:
        return [pool.size for pool in model.pools()], model.host_bytes()


@pytest.mark.parametrize("sizing", [{"hicache_ratio": 20.0}, {"hicache_size": 0.01}], ids=str)
@pytest.mark.parametrize("codec", GAINS)
def test_the_same_size_or_ratio_takes_the_same_bytes_and_holds_more_tokens(codec, sizing):
    ((plain_tokens,), plain_bytes), ((tokens,), taken) = (sizes(models.dense, name, **sizing) for name in ("", codec))
    assert 0.99 * plain_bytes < taken <= plain_bytes
    assert tokens / plain_tokens == pytest.approx(GAINS[codec], rel=0.015)


def with_separate_draft(name):
    return lambda: models.with_separate_draft(*models.MODELS[name]())


FOLLOWED = {
    **{name: name for name in models.MODELS if name != "DeepSeek-V4"},
    "DeepSeek-V3.2 in fp8": partial(models.indexed, dtype=FP8, width=656),
    "indexed with a separate draft": with_separate_draft("indexed"),
    "windowed with a separate draft": with_separate_draft("windowed"),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_pools_that_must_have_as_many_slots_are_paid_for_from_the_same_bytes(name):
    (plain, plain_bytes), (coded, taken) = (sizes(FOLLOWED[name], codec, hicache_ratio=4.0) for codec in ("", "lossy4"))
    assert 0.97 * plain_bytes < taken <= plain_bytes and coded[0] > 1.5 * plain[0]
    assert coded[-1] == plain[-1] if name.startswith("recurrent") else coded[-1] > 1.5 * plain[-1]


def test_sglangs_budget_is_charged_what_the_pools_take_and_no_less(lossy4):
    _, plain_bytes = sizes("indexed", "")
    with models.serving():
        with rig.base.host_memory_budget_scope(plain_bytes):
            models.Model("indexed")
        with rig.base.host_memory_budget_scope(plain_bytes * 9 // 10), pytest.raises(ValueError, match="Not enough"):
            models.Model("indexed")


class Server(ranks.Server):
    """Its latents are numbers, as bf16 or as DeepSeek-V3.2 keeps them in fp8. All else is random bits."""

    LAYERS = 2

    def __init__(self, codec, is_fp8, link=None):
        super().__init__(link, layers=self.LAYERS, **({"dtype": FP8, "width": 656} if is_fp8 else {}))
        self._codec = codec
        self._spans = [(0, 512, FP8), (512, 528, None), (528, 656, BF16)] if is_fp8 else [(0, 1152, BF16)]

    def _fields(self, pages):
        tokens = pages.view(-1, self._spans[-1][1])
        return [tokens[:, start:end].view(dtype or torch.uint8) for start, end, dtype in self._spans]

    def _rows(self, prompt):
        rows, generator = super()._rows(prompt), torch.Generator().manual_seed(prompt)
        for field in (field for pages in rows[: self.LAYERS] for field in self._fields(pages)):
            if field.is_floating_point():
                field.copy_(torch.randn(field.shape, generator=generator).to(field.dtype))
        return rows

    def _is_right(self, number, loaded, computed):
        if number >= self.LAYERS:
            return torch.equal(loaded, computed)
        return all(
            is_coded(ours, theirs, self._codec)
            if ours.dtype == BF16 or (ours.dtype == FP8 and self._codec != "lossy8")
            else torch.equal(*map(rig.bytes_of, (ours, theirs)))
            for ours, theirs in zip(self._fields(loaded), self._fields(computed), strict=True)
        )

    def hits(self, prompts):
        for prompt in range(prompts):
            self.compute(prompt)
            self.evict()
        hits = 0
        for prompt in range(prompts):
            if self.hit(prompt):
                hits += 1
                self.evict()
        return hits


@pytest.mark.parametrize(
    ("codec", "is_fp8"), [("lossy4", False), ("lossy8", False), ("lossy5", True), ("lossy8", True)]
)
def test_a_host_hit_has_its_latents_within_the_error_and_its_scales_and_indexer_exact(codec, is_fp8, monkeypatch):
    monkeypatch.setenv(CODEC, codec)
    with models.serving(hicache_ratio=0.7):
        server = Server(codec, is_fp8)
    pool = server.tree.host_pool_group.anchor_entry.host_pool
    prompts = pool.size // ranks.PROMPT_TOKENS
    assert server.hits(prompts + 1) == prompts >= 6
    assert counters(pool)["load"].link_bytes < counters(pool)["load"].bytes


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (BF16, {}),
        (torch.float16, {}),
        (FP8, {}),
        (torch.float8_e5m2, {}),
        (BF16, {"v_head_dim": 32}),
        (BF16, {"kv_cache_layout": "hnd"}),
    ],
    ids=str,
)
def test_every_head_of_every_token_comes_back_within_the_error(dtype, options, lossy4):
    with models.model(partial(models.dense, dtype, **options)) as model:
        cache = model.params.token_to_kv_pool_allocator.get_kvcache()
        buffers = [buffer.view(dtype).view(-1, 2, buffer.shape[-1]) for buffer in (*cache.k_buffer, *cache.v_buffer)]
        for buffer in buffers:
            # A tile with values of two neighbours would lose the smaller.
            scales = 30.0 ** torch.arange(2).view(2, 1)
            buffer.copy_((torch.randn(buffer.shape) * scales).to(dtype))
        model.load(model.save([1]), [3])
        for loaded, computed in ((buffer[48:64].float(), buffer[16:32].float()) for buffer in buffers):
            errors = (loaded - computed).norm(dim=2) / computed.norm(dim=2)
            assert 0.05 < errors.mean() < 0.12 and errors.max() < 0.25


def test_a_draft_within_the_pool_is_coded_as_its_own_type(lossy4):
    def model():
        params, components = models.dense(FP8)
        params.mtp_draft_device_pools = (
            memory_pool.MHATokenToKVPool(models.PAGES * 16, 16, torch.float8_e5m2, 2, 64, 1, rig.DEVICE, False),
        )
        return params, components

    with models.model(model) as made:
        keys = made.params.mtp_draft_device_pools[0].k_buffer[0].view(torch.float8_e5m2)
        keys.copy_(torch.randn(keys.shape).to(keys.dtype))
        made.load(made.save([1]), [3])
        assert is_coded(keys[48:64], keys[16:32], "lossy4")


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("MiniMax", "MHATokenToKOnlyPoolHost plain, though LONGSHORE_SGLANG_CODEC is set: an indexer's keys"),
        ("recurrent", "MambaPoolHost plain, though LONGSHORE_SGLANG_CODEC is set: it holds state"),
        ("windowed with a draft", "(draft_swa) plain, though LONGSHORE_SGLANG_CODEC is set: it is a separate draft"),
    ],
)
def test_other_pools_keep_their_bytes_and_the_log_says_which_lose_precision(name, said, monkeypatch, caplog):
    def last_pools_rows(codec):
        monkeypatch.setenv(CODEC, codec)
        with models.model(name) as model:
            model.save([5, 2])
            pool = model.pools()[-1]
            return [pool.get_data_page(page * pool.page_size).clone() for page in range(2)]

    plain = rig.bytes_of(*last_pools_rows(""))
    assert "LOSES PRECISION" not in caplog.text
    assert plain.any() and torch.equal(rig.bytes_of(*last_pools_rows("lossy4")), plain)
    assert said in caplog.text and "in lossy4, WHICH LOSES PRECISION" in caplog.text


@pytest.mark.parametrize(
    ("name", "codec", "arguments", "why"),
    [
        ("DeepSeek-V4", "lossy4", {}, "its pages mix values with other bytes"),
        (partial(models.dense, FP8), "lossy8", {}, "lossy8 would not make its rows of 64 float8_e4m3fn smaller"),
        (partial(models.dense, torch.float32), "lossy4", {}, "its values are float32"),
        (partial(models.dense, FP8), "lossy4", {"kv_cache_dtype": "mxfp8"}, "its values are mxfp8"),
        (partial(models.indexed, dtype=FP8, width=672), "lossy4", {}, "what its rows of 672 float8_e4m3fn are made of"),
    ],
    ids=["DeepSeek-V4", "fp8 in lossy8", "float32", "scaled", "unknown rows"],
)
def test_a_model_that_cannot_be_coded_is_as_without_the_setting(name, codec, arguments, why, monkeypatch, caplog):
    results = []
    for setting in ("", codec):
        monkeypatch.setenv(CODEC, setting)
        with models.model(name, **arguments) as model:
            model.load(model.save([5, 2]), [12, 9])
            results.append((model.host_bytes(), rig.bytes_of(*model.memory)))
    assert results[0][0] == results[1][0] and torch.equal(results[0][1], results[1][1])
    assert why in caplog.text and "LOSES PRECISION" not in caplog.text


@pytest.mark.parametrize("name", ["MXFP8", "NVFP4", "QSA indexer", "page envelope"])
def test_scaled_and_unknown_bytes_stay_plain(name, lossy4, caplog):
    pool = pools.build(name).pool
    assert counters(pool) is not None and f"Longshore leaves {type(pool).__name__}" in caplog.text
    assert f"plain, though {CODEC} is set" in caplog.text and "LOSES PRECISION" not in caplog.text


def shared_in_rank(rank):
    os.environ[CODEC] = "lossy4"
    with models.serving(hicache_ratio=0.2, hicache_write_policy="write_back"):
        server = Server("lossy4", False, ranks.SlowLink(lambda: None) if rank == 1 else None)
    pools = [entry.host_pool for entry in server.tree.host_pool_group.entries]
    taken = sum(pool.longshore_carrier.lanes[0].loads.nbytes for pool in pools)
    return pools[0].size, taken, server.hits(10), frozenset(ranks.segments())


def test_ranks_share_one_coded_copy_in_the_memory_of_both():
    plain, plain_bytes = sizes(partial(models.indexed, layers=Server.LAYERS), "", hicache_ratio=0.2)
    first, second = ranks.run(shared_in_rank, 2)
    tokens, taken, hits, segments = first
    assert first == second and len(segments) == 3 and hits == 10
    assert tokens > 2 * 2.8 * plain[0] and taken <= 2 * plain_bytes


def stage_in_rank(rank):
    """The second stage alone has a draft, and so room for fewer tokens."""
    name = with_separate_draft("indexed") if rank == 1 else "indexed"
    return [sizes(name, "lossy4", stages=stages)[0][0] for stages in (None, torch.distributed.group.WORLD)]


def test_pipeline_stages_get_the_same_number_of_tokens():
    (roomy, first), (tight, second) = ranks.run(stage_in_rank, 2)
    assert roomy > tight == first == second


def test_a_coded_pool_hands_out_no_rows(lossy4):
    with (
        models.model("indexed") as model,
        pytest.raises(ValueError, match=f"{CODEC} cannot be used with get_contiguous_buf_infos"),
    ):
        model.pools()[0].get_contiguous_buf_infos()


@pytest.mark.parametrize(
    ("variables", "arguments", "said"),
    [
        ({CODEC: "lossy3"}, {}, ': expected one of .*"lossy4".*, found "lossy3"'),
        ({CODEC: "1"}, {}, ": expected one of"),
        ({"LONGSHORE_SGLANG_PACKED": "1"}, {}, " cannot be used with LONGSHORE_SGLANG_PACKED"),
        ({"SGLANG_HUGEPAGE_SIZE": "2MB"}, {}, " cannot be used with SGLANG_HUGEPAGE_SIZE"),
        ({}, {"hicache_storage_backend": "shm"}, " cannot be used with the storage back end 'shm'"),
        (
            {},
            {"disaggregation_decode_host_receive_threshold": 0.5},
            " cannot be used with --disaggregation-decode-host",
        ),
    ],
)
def test_the_launcher_refuses_it_and_so_does_a_pool(variables, arguments, said, lossy4, monkeypatch):
    rig.launch(enable_hierarchical_cache=True)
    for variable in variables.items():
        monkeypatch.setenv(*variable)
    with pytest.raises(ValueError, match=CODEC + said):
        rig.launch(enable_hierarchical_cache=True, **arguments)
    with pytest.raises(ValueError, match=CODEC + said), models.model(models.dense, **arguments):
        pass


def test_the_launcher_refuses_an_sglang_that_does_not_say_what_a_latent_is_made_of(lossy4, monkeypatch):
    monkeypatch.delattr(rig.infos.MLABufferInfo, "packed_fp8")
    monkeypatch.setattr(rig.infos.MLABufferInfo, "__annotations__", {})
    with pytest.raises(ValueError, match=f"{CODEC} cannot be used with this SGLang: MLABufferInfo has no packed_fp8"):
        rig.launch(enable_hierarchical_cache=True)
