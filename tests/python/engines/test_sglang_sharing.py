"""`LONGSHORE_SGLANG_SHARED`: one host copy for several ranks. An `_in_rank` function runs in each of them."""

import os
import random
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig  # isort: skip
import sglang_models as models
import sglang_ranks as ranks
from sglang.srt.mem_cache.kv.memory.views import MLAKVView
from sglang_ranks import PAGE, PROMPT_TOKENS, SHARED, Server, SlowLink

from longshore import kv
from longshore.integrations.sglang import _sglang, counters

TOKEN_BYTES = 8 * (576 * 2 + 132)  # Latents and index keys of eight layers.
OWN_TOKENS = (2 * models.PAGES + 1) * PAGE  # SGLang adds a page.


def shared_model(name):
    return models.model(name, group=torch.distributed.group.WORLD)


def tokens_that_come_back(server, prompts):
    for prompt in range(prompts):
        server.compute(prompt)
        server.evict()
    hits = 0
    for prompt in range(prompts):
        if server.hit(prompt):
            hits += 1
            server.evict()
    return hits * PROMPT_TOKENS


def capacity_in_rank(rank, sizing):
    """With just the budget that SGLang's own pools need."""
    found = {}
    for setting, prompts in (("0", 20), ("1", 52)):
        os.environ[SHARED] = setting
        with models.serving(**sizing), rig.base.host_memory_budget_scope((OWN_TOKENS + PAGE) * TOKEN_BYTES):
            server = Server()
        pools = [entry.host_pool for entry in server.tree.host_pool_group.entries]
        private = sum(
            buffer.nbytes for buffer in (pools[0].kv_buffer, pools[1].index_k_with_scale_buffer) if buffer.is_cpu
        )
        found[setting] = tokens_that_come_back(server, prompts), private, counters(pools[0])["save"].bytes / prompts
    return found["0"], found["1"], ranks.segments()


@pytest.mark.parametrize("sizing", [{}, {"hicache_size": (2 * models.PAGES * PAGE + 0.5) * 8 * 576 * 2 / 1e9}], ids=str)
def test_three_ranks_keep_three_times_the_tokens_in_the_same_memory_and_share_the_saving(sizing):
    own, shared, segments = zip(*ranks.run(capacity_in_rank, 3, sizing), strict=True)
    own_tokens, own_memory, _ = zip(*own, strict=True)
    tokens, private_memory, saved = zip(*shared, strict=True)
    assert own_tokens == (2048,) * 3 and tokens == (3 * OWN_TOKENS // PROMPT_TOKENS * PROMPT_TOKENS,) * 3
    assert segments[0] == segments[1] == segments[2] and not any(private_memory)
    assert 3 * 2048 * TOKEN_BYTES <= sum(segments[0].values()) <= sum(own_memory) + len(segments[0]) * (2 << 20)
    assert saved == tuple(PROMPT_TOKENS * TOKEN_BYTES * layers / 8 for layers in (2, 3, 3))


def chat_in_rank(rank, policy, is_fenced):
    """Each prompt is asked for again as soon as it has left the device, and old ones lose their slots to new ones."""
    with models.serving(hicache_write_policy=policy, hicache_ratio=0.2):
        server = Server(SlowLink() if rank == 1 else None)
        if is_fenced:  # As under SGLang's overlap scheduler, where not even this rank waits for its write-back.
            controller = server.tree.cache_controller
            stream = torch.get_device_module(rig.DEVICE).current_stream()
            controller.write_fence_stream = controller.load_fence_stream = stream
            assert server.tree._can_fence_write_back_on_streams()
        choices, old_hits = random.Random(0), []
        for prompt in range(8):
            server.compute(prompt)
            server.evict()
            assert server.hit(prompt)
            server.evict()
            old_hits.append(server.hit(choices.randint(0, prompt)))
            if old_hits[-1]:
                server.evict()
    return old_hits


@pytest.mark.parametrize(
    ("policy", "is_fenced"), [("write_through", False), ("write_back", False), ("write_back", True)]
)
def test_no_rank_loads_a_page_before_a_slow_one_has_saved_its_part(policy, is_fenced):
    fast, slow = ranks.run(chat_in_rank, 2, policy, is_fenced)
    assert fast == slow and set(fast) == {True, False}


def reuse_in_rank(rank):
    link = SlowLink() if rank == 1 else None
    with shared_model("indexed") as model:
        latents = torch.stack(model.params.token_to_kv_pool_allocator.get_kvcache().kv_buffer)
        (old,) = model.save([1])
        model.load([old], [2], wait=False)
        model.group.clear()
        (new,) = model.save([3])
        if link:
            link.drain()
        loaded = torch.stack(model.params.token_to_kv_pool_allocator.get_kvcache().kv_buffer)[:, 2 * PAGE : 3 * PAGE]
        return torch.equal(old.slots, new.slots), torch.equal(*map(rig.bytes_of, (loaded, latents[:, PAGE : 2 * PAGE])))


def test_no_rank_saves_over_a_page_that_a_slow_one_is_still_loading():
    assert ranks.run(reuse_in_rank, 2) == [(True, True)] * 2


def round_trip_in_rank(rank, name, is_packed):
    """The cache after a save and a load, and the pools' sizes and sharing: without the setting, and with it."""
    os.environ["LONGSHORE_SGLANG_PACKED"] = str(int(is_packed))
    caches, sizes = [], []
    for setting in "01":
        os.environ[SHARED] = setting
        with shared_model(name) as model:
            if name == "recurrent with MLA":  # Each rank has other heads of the state.
                model.params.req_to_token_pool.mamba_pool.mamba_cache.temporal.fill_(rank)[:, 6] += 10
            model.load(model.save([5, 2], [7]), [12, 9], [14])
            caches.append(rig.bytes_of(*model.memory))
            sizes.append([pool.size // pool.page_size for pool in model.pools()])
    return torch.equal(*caches), *sizes


@pytest.mark.parametrize(
    ("name", "is_packed", "pages"),
    [
        ("indexed with drafts", False, [99, 99]),
        ("indexed", True, [99, 99]),
        ("DeepSeek-V4", False, [96] * 6),
        ("recurrent with MLA", False, [99, 33]),
    ],
)
def test_a_models_pools_bring_back_what_private_ones_do_and_only_replicated_ones_grow(name, is_packed, pages):
    for is_equal, own_pages, shared_pages in ranks.run(round_trip_in_rank, 3, name, is_packed):
        assert is_equal and max(own_pages) <= 33 and shared_pages == pages


def drafted_in_rank(rank):
    """With just the budget that SGLang's own pools need."""

    def model():
        return models.Model(lambda: models.with_separate_draft(*models.indexed()), torch.distributed.group.WORLD)

    with models.serving(), mock.patch.dict(os.environ, {SHARED: "0"}):
        own_bytes = model().host_bytes()
    with models.serving(), rig.base.host_memory_budget_scope(own_bytes):
        shared = model()
    return own_bytes, shared.group.size, shared.host_bytes(), shared.group.get_pool("draft").kv_buffer.nbytes


def test_a_separate_drafts_pools_are_paid_for_from_the_same_memory():
    own_bytes, tokens, seen_bytes, draft_bytes = ranks.run(drafted_in_rank, 3)[0]
    assert 0.97 * 3 * own_bytes < seen_bytes + 2 * draft_bytes <= 3 * own_bytes and tokens > 2 * OWN_TOKENS


def stage_in_rank(rank):
    """Two pipeline stages, of three ranks and of two."""
    groups = [torch.distributed.new_group(members) for members in ([0, 1, 2], [3, 4], [0, 3], [1, 4])]
    stages = groups[2 + rank % 3] if rank != 2 else None
    with models.model("indexed", group=groups[rank // 3], stages=stages) as model:
        latents = model.params.token_to_kv_pool_allocator.get_kvcache().kv_buffer
        for layer in latents:
            layer[PAGE : 2 * PAGE] = 1 + rank // 3
        model.load(model.save([1]), [2])
        values = torch.stack(latents)[:, 2 * PAGE : 3 * PAGE].unique().tolist()
        return model.group.size, values


def test_each_pipeline_stage_has_a_copy_of_its_own_and_all_have_as_many_tokens():
    assert ranks.run(stage_in_rank, 5) == [(2 * OWN_TOKENS, [1])] * 3 + [(2 * OWN_TOKENS, [2])] * 2


def other_order_in_rank(rank):
    with shared_model("DeepSeek-V4") as model:
        if rank == 1:
            model.group.entry_map = dict(reversed(model.group.entry_map.items()))
        model.load(model.save([1]), [4])
    return "loaded"


def test_ranks_may_list_a_transfers_pools_in_different_orders():
    assert ranks.run(other_order_in_rank, 2) == ["loaded"] * 2


def lost_save_in_rank(rank, fate, report):
    """The second rank's part of a write-back never arrives."""

    def fail():
        if fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        raise IndexError("the save has failed")

    with models.serving(hicache_write_policy="write_back"):
        server = Server(SlowLink(fail) if rank == 1 else None)
        report.with_suffix(f".{rank}").write_text(" ".join(ranks.segments()))
        server.compute(0)
        server.evict()
        return server.hit(0)


@pytest.mark.parametrize("fate", ["killed", "failed"])
def test_a_rank_that_ends_in_a_save_stops_the_others_before_they_load_and_no_memory_is_left(fate, tmp_path):
    survivor, lost = ranks.outcomes(lost_save_in_rank, 2, fate, tmp_path / "segments")
    assert lost is None if fate == "killed" else "the save has failed" in lost
    assert "start_loading" in survivor and "rank 1, with which rank 0 shares its host pools, has ended" in survivor
    used = set((tmp_path / "segments.1").read_text().split())
    alive = {line.split()[1] for line in Path("/proc/sysvipc/shm").read_text().splitlines()}
    assert len(used) == 3 and not used & alive


def stray_in_rank(rank, fault):
    with shared_model("indexed") as model:
        saved = model.save([1], [2])
        if rank == 2 and fault == "saves to other slots":
            model.group.alloc(PAGE)
        if fault == "saves to other slots" or (rank == 2 and fault == "saves while others load"):
            model.save([3])
        else:
            model.load([saved[rank == 2]], [4])


@pytest.mark.parametrize("fault", ["saves to other slots", "loads other slots", "saves while others load"])
def test_if_one_ranks_host_indices_differ_all_ranks_stop(fault):
    for failure, others in zip(ranks.outcomes(stray_in_rank, 3, fault), ["2", "2", "0, 1"], strict=True):
        assert "the ranks' host indices disagree" in failure and f"that rank {others} has come to" in failure


def absent_in_rank(rank):
    with models.serving(watchdog_timeout=0.2):
        model = models.Model("indexed", torch.distributed.group.WORLD)
        return model.save([1]) if rank == 0 else "idle"


def test_a_rank_that_skips_a_transfer_is_named_after_the_watchdogs_time():
    failure, idle = ranks.outcomes(absent_in_rank, 2)
    assert idle == "idle" and "rank 1 has not come to a transfer" in failure


def machines_in_rank(rank, machines):
    """A name means nothing on another machine."""
    make = kv.HostPool.__init__

    def make_here(pool, layers, slots, page_slots=1, layout="page_first", quota=None, packed=False, name=None):
        make(pool, layers, slots, page_slots, layout, quota, packed, name and f"{name}-{machines[rank]}")

    with mock.patch.object(kv.HostPool, "__init__", make_here), models.serving():
        server = Server()
    return tokens_that_come_back(server, 1), server.tree.host_pool_group.size, frozenset(ranks.segments())


def test_each_machine_has_a_whole_copy_and_all_grow_by_the_fewest_ranks():
    tokens, sizes, segments = zip(*ranks.run(machines_in_rank, 5, "aabab"), strict=True)
    assert tokens == (PROMPT_TOKENS,) * 5 and sizes == (2 * OWN_TOKENS,) * 5
    assert segments[0] == segments[1] == segments[3] and segments[2] == segments[4] and not segments[0] & segments[2]


def test_ranks_that_are_each_alone_on_a_machine_keep_their_own_pools():
    assert ranks.run(machines_in_rank, 2, "ab") == [(PROMPT_TOKENS, OWN_TOKENS, frozenset())] * 2


def rocm_in_rank(rank):
    with mock.patch("longshore.integrations._shared_memory.rocm_limit", return_value=1 << 40), models.serving():
        too_little = rig.base.host_memory_budget_scope(OWN_TOKENS * TOKEN_BYTES * 3 // 4)
        with too_little, pytest.raises(ValueError, match="Not enough host memory"):
            Server()
        server = Server()
    return (
        tokens_that_come_back(server, 1),
        server.tree.host_pool_group.size,
        max(ranks.segments().items(), key=lambda item: item[1]),
    )


def test_on_rocm_each_rank_pays_for_the_whole_pool_which_is_shared_but_does_not_grow():
    first, second = ranks.run(rocm_in_rank, 2)
    assert first == second and first[:2] == (PROMPT_TOKENS, OWN_TOKENS)
    assert first[2][1] >= OWN_TOKENS * 8 * 576 * 2


def refusals_in_rank(rank):
    with pytest.raises(ValueError, match=f"{SHARED} cannot be used with this model"), shared_model("MiniMax"):
        pass
    with shared_model("indexed") as model:
        page = torch.arange(PAGE)
        for pool in model.pools():
            with pytest.raises(ValueError, match="through SGLang's transfer engine"):
                pool.backup_from_device_all_layer(None, page, page, "kernel")
            with pytest.raises(ValueError, match="through SGLang's transfer engine"):
                pool.load_to_device_per_layer(None, page, page, 0, "kernel")
            with pytest.raises(ValueError, match="in SGLang's layout"):
                pool.get_data_page(0)
    return "refused"


def test_a_model_with_heads_is_refused_and_so_is_all_that_would_pass_the_ranks_order_by():
    assert ranks.run(refusals_in_rank, 2) == ["refused"] * 2


def other_size_in_rank(rank, name):
    with models.model(name, group=torch.distributed.group.WORLD, hicache_ratio=2.0 + rank) as model:
        return model.group.size


def test_ranks_with_different_budgets_settle_on_the_smaller_or_do_not_start():
    assert ranks.run(other_size_in_rank, 2, "indexed") == [2 * OWN_TOKENS] * 2
    failures = ranks.outcomes(other_size_in_rank, 2, "DeepSeek-V4")
    assert all(isinstance(failure, ranks.Failure) for failure in failures)
    assert any("ValueError" in failure and "slots" in failure.splitlines()[-1] for failure in failures)


@pytest.fixture
def shared(monkeypatch):
    monkeypatch.setenv(SHARED, "1")


def test_a_server_of_one_rank_keeps_its_pool_and_says_so(shared, caplog):
    with models.model("indexed") as model:
        assert model.group.size == OWN_TOKENS and "shares no pool" in caplog.text


REFUSED = [
    *((name, True if harmless is False else 2) for (_, name), harmless in _sglang.UNSHARED_MODES.items()),
    ("disaggregation_decode_retraction_backup", "host_pool"),
    ("disaggregation_decode_host_receive_threshold", 0.5),
]


@pytest.mark.parametrize(("name", "value"), REFUSED)
def test_the_launcher_refuses_a_mode_by_its_name(name, value, shared):
    with pytest.raises(ValueError, match=f"{SHARED} cannot be used with --{name.replace('_', '-')}"):
        rig.launch(enable_hierarchical_cache=True, **{name: value})


def test_a_retraction_backup_that_sglang_chooses_after_the_launch_is_refused_too(shared):
    with (
        models.serving(disaggregation_decode_retraction_backup="host_pool"),
        pytest.raises(ValueError, match="cpu_tensor"),
    ):
        models.Model("indexed")


def test_the_launcher_refuses_storage_and_chosen_memory_but_nothing_that_works(shared, monkeypatch):
    rig.launch(enable_hierarchical_cache=True, hicache_write_policy="write_back")
    rig.launch(dcp_size=2)  # There will be no host pool.
    with pytest.raises(ValueError, match=f"{SHARED} cannot be used with the storage back end"):
        rig.launch(enable_hierarchical_cache=True, hicache_storage_backend="file")
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="cannot share the driver's memory"):
        patch.setenv("LONGSHORE_POOL_MEMORY", "driver")
        rig.launch(enable_hierarchical_cache=True)
    monkeypatch.setenv("SGLANG_HUGEPAGE_SIZE", "2MB")
    with pytest.raises(ValueError, match=f"{SHARED} cannot be used with SGLANG_HUGEPAGE_SIZE"):
        rig.launch(enable_hierarchical_cache=True)


@pytest.mark.parametrize("change", ["storage_rank_replicated", "layer_shard_enabled", "an_unknown_mode"])
def test_the_launcher_refuses_an_sglang_that_is_not_as_sharing_assumes(change, shared, monkeypatch):
    if change == "storage_rank_replicated":
        monkeypatch.setattr(MLAKVView, change, False)
    elif change == "layer_shard_enabled":
        monkeypatch.setattr(rig.mla.MLATokenToKVPoolHost, "__init__", lambda self, buffer_info, dcp_size: None)
    else:
        monkeypatch.setitem(_sglang.UNSHARED_MODES, ("parallel", change), 1)
    with pytest.raises(ValueError, match=f"{SHARED} cannot be used with this SGLang: .*{change}"):
        rig.launch(enable_hierarchical_cache=True)
