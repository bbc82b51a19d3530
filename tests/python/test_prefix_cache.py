"""PrefixCache in memory."""

import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import TOKEN_BYTES, WINDOW, held, ids, keep, run, tiny

from longshore import kv
from longshore.integrations.transformers import PrefixCache, Stats, _pages

PAGE_BYTES = 32 * TOKEN_BYTES
ROOM = 4 << 20


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def empty(model, static, length=256):
    if static:
        return transformers.StaticCache(model.config, max_cache_len=length)
    return transformers.DynamicCache(config=model.config)


def generate(model, tokens, cache):
    prompt = torch.tensor([tokens], device=model.device)
    options = dict(max_new_tokens=4, return_dict_in_generate=True, output_logits=True, disable_compile=True)
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), cache=cache, **options)
    return output.sequences[0].tolist(), torch.cat(output.logits)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("kind", ["full", "sliding", "mixed", "latent"])
def test_a_chat_has_the_logits_of_an_unbroken_run(kind, static, device):
    model = tiny(kind).to(device)
    prefixes, unbroken, chat, stored = PrefixCache(model, ROOM), empty(model, static), [], 0
    # The turns end before the window's edge, on it and beyond it; within a page, and at its end.
    for turn, length in enumerate([2, 1, 0, 0, 12, 1, 70], 1):
        chat += ids(length, turn)
        cache = prefixes.load(chat, empty(model, static))
        assert cache.get_seq_length() == stored
        expected = generate(model, chat, unbroken)[1]
        chat, logits = generate(model, chat, cache)
        assert torch.equal(logits, expected)
        stored = prefixes.store(chat, cache)
        assert stored == len(chat) - 1


@pytest.mark.parametrize("length", [WINDOW - 1, WINDOW, WINDOW + 1, 40])
@pytest.mark.parametrize("static", [False, True])
def test_a_loaded_cache_can_be_stored_at_once_and_gives_no_row_that_it_lacks(static, length):
    model, tokens = tiny("mixed"), ids(length)
    first, second = PrefixCache(model, ROOM), PrefixCache(model, ROOM)
    keep(first, model, tokens)
    second.store(tokens, first.load([*tokens, 1], empty(model, static)))
    assert held(second, model, tokens) == length
    assert held(second, model, tokens[:-1]) == (length - 1 if length < WINDOW else 0)


def test_a_load_gives_the_longest_prefix_to_the_token():
    model, rng, stored, known = tiny(), random.Random(0), [[]], {()}
    prefixes = PrefixCache(model, ROOM)
    for _ in range(60):
        base = rng.choice(stored)
        tokens = base[: rng.choice([len(base), rng.randint(0, len(base))])] + rng.choices([1, 2], k=rng.randint(1, 40))
        own = {tuple(tokens[:n]) for n in range(len(tokens) + 1)}
        assert held(prefixes, model, tokens) == max(map(len, own & known))
        keep(prefixes, model, tokens)
        stored.append(tokens)
        known |= own
    assert prefixes.stats.tokens == len(known) - 1


def test_the_last_token_is_left_for_the_model():
    model = tiny()
    prefixes = PrefixCache(model, ROOM)
    keep(prefixes, model, ids(33))
    assert [prefixes.load(ids(count)).get_seq_length() for count in (0, 1, 2, 33, 34)] == [0, 0, 1, 32, 33]
    assert prefixes.store([], empty(model, False)) == prefixes.store([1], empty(model, True)) == 0


@pytest.mark.parametrize("kind", ["full", "sliding", "mixed"])
def test_a_prompt_that_is_longer_than_the_dock(kind, device):
    model = tiny(kind).to(device)
    prefixes, cache = PrefixCache(model, ROOM), empty(model, False)
    for length in (1030, 2060):
        prefixes.store(ids(length), run(model, ids(length), cache))
        for ours, theirs in zip(prefixes.load(ids(length + 1)).layers, cache.layers, strict=True):
            assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)


def test_sliding_layers_hit_only_where_their_whole_window_is_held():
    model, tokens = tiny("mixed"), ids(100)
    prefixes = PrefixCache(model, ROOM)
    keep(prefixes, model, tokens)
    assert [held(prefixes, model, tokens[:n]) for n in (100, 99, 50)] == [100, 0, 0]
    keep(prefixes, model, tokens[:50])
    keep(prefixes, model, tokens[:45])
    assert [held(prefixes, model, tokens[:n]) for n in (100, 99, 47, 44)] == [100, 50, 47, 0]

    recording = empty(model, False)
    recording.activate_past_recording()
    prefixes.store(tokens, run(model, tokens, recording))
    assert [held(prefixes, model, tokens[:n]) for n in (99, 44, 3)] == [99, 44, 3]


def test_the_least_recently_used_go_first_and_from_their_ends():
    model = tiny()
    prefixes = PrefixCache(model, 6 * PAGE_BYTES + PAGE_BYTES // 2)
    for first in (1, 2, 3):
        keep(prefixes, model, ids(64, first))
    prefixes.load(ids(65, 1))
    keep(prefixes, model, ids(96, 4))
    assert [held(prefixes, model, ids(96, first)) for first in (1, 2, 3, 4)] == [64, 0, 32, 96]
    assert keep(prefixes, model, ids(500, 1)) == held(prefixes, model, ids(500, 1)) == 192


def test_it_tells_its_hits_misses_and_bytes():
    model = tiny()
    prefixes = PrefixCache(model, ROOM)
    keep(prefixes, model, ids(40))
    for tokens in (ids(50), ids(10), ids(7, 2)):
        prefixes.load(tokens)
    stats = prefixes.stats
    assert stats == Stats(
        hits=2, misses=1, hit_tokens=49, missed_tokens=18, tokens=40, bytes=stats.bytes, folder_bytes=0
    )
    assert 2 * PAGE_BYTES <= stats.bytes < 2.2 * PAGE_BYTES


def test_a_lookup_visits_the_prompts_pages_alone(monkeypatch):
    model, visits, find = tiny(), [], _pages.Pages.find
    prefixes = PrefixCache(model, ROOM)
    for last in range(1, 64):
        keep(prefixes, model, [*ids(40), last, 1])
    monkeypatch.setattr(_pages.Pages, "find", lambda *arguments: visits.append(1) or find(*arguments))
    assert held(prefixes, model, [*ids(40), 63, 1]) == 42 and len(visits) == 3


def test_a_codec_holds_more_tokens(device):
    model, tokens = tiny(dtype=torch.bfloat16, head_dim=64).to(device), ids(500)
    cache = run(model, tokens)
    plain, coded = (PrefixCache(model, 9 * PAGE_BYTES, codec=codec) for codec in (None, "lossy4"))
    assert plain.store(tokens, cache) == 128 and coded.store(tokens, cache) == 500
    for ours, theirs in zip(coded.load([*tokens, 1]).layers, cache.layers, strict=True):
        assert 0 < (ours.keys - theirs.keys).norm() < 0.11 * theirs.keys.norm()


def test_threads_that_evict_each_other_get_their_own_rows(device, tmp_path):
    model = tiny("mixed").to(device)
    prefixes = PrefixCache(model, 7 * PAGE_BYTES, folder=tmp_path, folder_bytes=ROOM)

    def chat(first):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for length in range(10, 100, 10):
                assert held(prefixes, model, ids(length, first)) == length - 10
                keep(prefixes, model, ids(length, first))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(chat, range(1, 5)))
    assert (prefixes.stats.hits, prefixes.stats.misses) == (32, 4)


@pytest.mark.parametrize("static", [False, True])
def test_a_load_goes_to_the_tensors_that_a_cache_has_now(static):
    model, tokens = tiny(), ids(40)
    prefixes, cache = PrefixCache(model, ROOM), run(model, tokens, empty(model, static))
    prefixes.store(tokens, cache)
    expected, replaced = cache.layers[0].keys.clone(), cache.layers[0].keys
    cache.reorder_cache(torch.tensor([0]))
    cache.reset()
    current = cache.layers[0].keys
    replaced.fill_(7)
    assert prefixes.load([*tokens, 1], cache) is cache
    assert torch.equal(cache.layers[0].keys, expected) and (replaced == 7).all()
    assert not static or cache.layers[0].keys is current  # A compiled model has its address.


def test_a_store_that_is_interrupted_leaves_no_wrong_page(monkeypatch):
    model, save = tiny(), kv.HostPool.save
    prefixes = PrefixCache(model, 4 * PAGE_BYTES + PAGE_BYTES // 2)
    keep(prefixes, model, ids(64, 2))
    keep(prefixes, model, ids(40))

    def interrupted(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kv.HostPool, "save", interrupted)
        keep(prefixes, model, ids(90))
    assert [held(prefixes, model, ids(90, first)) for first in (1, 2)] == [40, 32]
    assert keep(prefixes, model, ids(128)) == held(prefixes, model, ids(128)) == 128


def test_a_cache_with_gradients_leaves_none_behind():
    model = tiny()
    prefixes = PrefixCache(model, ROOM)
    prefixes.store(ids(40), model(torch.tensor([ids(40)])).cache)
    assert not prefixes.load(ids(41)).layers[0].keys.requires_grad


def test_inference_mode_may_come_and_go():
    model = tiny()
    with torch.inference_mode():
        prefixes, cache = PrefixCache(model, ROOM), run(model, ids(40))
    prefixes.store(ids(40), cache)
    with torch.inference_mode():
        assert held(prefixes, model, ids(40)) == 40


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.load_state_dict(tiny(seed=1).state_dict()),
        lambda model: model.load_state_dict(tiny(seed=1).state_dict(), assign=True),
        lambda model: model.half(),
        lambda model: model.model.rotary_emb.inv_freq.mul_(2),
        lambda model: model.train(),
        lambda model: setattr(model, "peft_config", {"default": None}),
    ],
)
def test_a_model_that_has_changed_is_refused(change):
    model = tiny()
    prefixes = PrefixCache(model, ROOM)
    change(model)
    with pytest.raises(ValueError, match=r"^model: (its weights were changed|it is in training|it has PEFT)"):
        prefixes.load(ids(5))


def test_other_models_are_refused_by_name():
    t5 = transformers.T5Config(vocab_size=8, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    stretched = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    for model, message in [
        ("gpt2", "expected a model of transformers"),
        (tiny("recurrent"), "layer 0 is a LinearAttentionLayer"),
        (transformers.T5ForConditionalGeneration(t5).eval(), "T5ForConditionalGeneration has an encoder"),
        (tiny(vision_config={}), "takes more than text"),
        (tiny("mixed", use_bidirectional_attention=True), "bidirectional"),
        (tiny(rope_parameters=stretched), "rope_type is 'dynamic'"),
        (tiny().train(), "training mode"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^model: .*{message}"):
            PrefixCache(model, ROOM)


def test_bad_arguments_are_refused_by_name(tmp_path):
    model, tokens = tiny("mixed"), ids(20)
    prefixes, cache, batch = PrefixCache(model, ROOM), run(model, tokens), run(model, tokens)
    recording, both = empty(model, False), transformers.EncoderDecoderCache(cache, cache)
    batch.batch_repeat_interleave(2)
    recording.activate_past_recording()
    for call, message in [
        (lambda: PrefixCache(model, 100), "nbytes: 100 is too few"),
        (lambda: PrefixCache(model, 1e9), "nbytes: expected an int"),
        (lambda: PrefixCache(model, ROOM, codec="zip"), "codec"),
        (lambda: PrefixCache(model, ROOM, folder=3), "folder: expected a path"),
        (lambda: PrefixCache(model, ROOM, folder_bytes=ROOM), "folder_bytes: there is no folder"),
        (lambda: PrefixCache(model, ROOM, folder=tmp_path, folder_bytes=100), "folder_bytes: 100 is too few"),
        (lambda: prefixes.load("hello"), "tokens: expected token ids"),
        (lambda: prefixes.load([1.5]), "tokens: expected token ids"),
        (lambda: prefixes.load([tokens, tokens]), "tokens: expected one sequence"),
        (lambda: prefixes.load(tokens, cache), "cache: it already has 20 tokens"),
        (lambda: prefixes.load(tokens, recording), "cache: it records its past"),
        (lambda: prefixes.load(tokens, transformers.DynamicCache()), "cache: it has 0 layers"),
        (lambda: prefixes.load(tokens, empty(model, True, 19)), "cache: its max_cache_len of 19"),
        (lambda: prefixes.store(tokens[1:], cache), "tokens: there are 19, but the cache has seen 20"),
        (lambda: prefixes.store(tokens, both), "cache: expected .* found EncoderDecoderCache"),
        (lambda: prefixes.store(tokens, batch), "cache: it has a batch of 2"),
        (lambda: prefixes.store(tokens, run(tiny(), tokens)), "cache: layer 0 has another window"),
        (lambda: prefixes.store(tokens, run(tiny("mixed").half(), tokens)), "cache: layer 0 has rows of torch.float16"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^{message}"):
            call()
    nothing = Stats(hits=0, misses=0, hit_tokens=0, missed_tokens=0, tokens=0, bytes=0, folder_bytes=0)
    assert prefixes.stats == nothing and not list(tmp_path.iterdir())
    prefixes.close()
    with pytest.raises(ValueError, match="is closed"):
        prefixes.load(tokens)


@pytest.mark.skipif(bool(os.environ.get("HF_HUB_OFFLINE")), reason="it downloads SmolLM2")
def test_the_chat_example_hits_and_has_the_logits_of_an_unbroken_run():
    example = Path(__file__).parents[2] / "examples/chat.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    hits, prompts = zip(*(map(int, turn) for turn in re.findall(r"(\d+) of (\d+) tokens", done.stdout)), strict=True)
    assert hits[0] == 0 and hits[1] >= prompts[0] and hits[2] >= prompts[1]
    assert "equal those of an unbroken run" in done.stdout


def test_an_earlier_transformers_is_refused_by_name():
    script = """
import importlib.metadata, transformers
importlib.metadata.version = lambda name: "5.17.0"
import longshore.integrations.transformers
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: transformers>=5.27 is required" in done.stderr
    assert "found transformers==5.17.0" in done.stderr
