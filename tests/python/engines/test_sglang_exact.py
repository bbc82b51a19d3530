"""`LONGSHORE_SGLANG_CODEC=exact`: more tokens in the same bytes, and every bit back."""

import os
from functools import partial

import pytest
import torch

pytest.importorskip("sglang", reason="`scripts/engines` installs it")

import sglang_rig as rig  # isort: skip
import sglang_models as models
import sglang_ranks as ranks
from test_sglang_codec import CODEC, Server, sizes


@pytest.mark.parametrize("sizing", [{"hicache_ratio": 100.0}, {"hicache_size": 0.05}], ids=str)
def test_the_same_size_or_ratio_takes_the_same_bytes_and_the_log_speaks_of_no_loss(sizing, caplog):
    ((plain_tokens,), plain_bytes), ((tokens,), taken) = (sizes(models.dense, name, **sizing) for name in ("", "exact"))
    assert 0.99 * plain_bytes < taken <= plain_bytes and tokens >= 1.39 * plain_tokens
    assert "PRECISION" not in caplog.text


@pytest.mark.parametrize("name", ["indexed with drafts", "windowed", "recurrent", "MiniMax"])
def test_random_bits_come_back_as_from_a_plain_pool(name, monkeypatch):
    tokens, loaded = [], []
    for codec in ("", "exact"):
        monkeypatch.setenv(CODEC, codec)
        with models.model(name, hicache_ratio=8.0) as model:
            model.load(model.save([5, 2]), [12, 9])
            tokens.append(model.pools()[0].size)
            loaded.append(rig.bytes_of(*model.memory))
    assert tokens[1] > 1.1 * tokens[0] and torch.equal(*loaded)


@pytest.mark.parametrize(
    ("name", "why"),
    [
        (partial(models.dense, torch.float16), "exact would not make its rows of 64 float16 smaller"),
        ("MiniMax", "only pools of plain keys and values, or of latents, are coded"),
    ],
    ids=["float16", "an indexer"],
)
def test_the_log_says_why_a_pool_stays_plain(name, why, caplog):
    sizes(name, "exact")
    assert f"plain, though {CODEC} is set: {why}" in caplog.text


class ExactServer(Server):
    _is_right = ranks.Server._is_right


def shared_in_rank(rank):
    os.environ[CODEC] = "exact"
    with models.serving(hicache_ratio=2.0, hicache_write_policy="write_back"):
        server = ExactServer("exact", False)
    return server.tree.host_pool_group.anchor_entry.host_pool.size, server.hits(10)


def test_ranks_share_one_copy_and_get_the_same_number_of_tokens():
    (plain, _), _ = sizes(partial(models.indexed, layers=Server.LAYERS), "", hicache_ratio=2.0)
    first, second = ranks.run(shared_in_rank, 2)
    assert first == second and first[0] > 2 * 1.2 * plain and first[1] == 10
