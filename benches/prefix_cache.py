"""PrefixCache: the time to the first token after a hit, beside recomputing; and how a load's time grows.

    python benches/prefix_cache.py first-token [--small] [--codec NAME]...
    python benches/prefix_cache.py lookup

The models have random weights, so nothing is downloaded. Without --small, first-token needs 24 GiB of GPU memory.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from report import Tables

from longshore.integrations.transformers import PrefixCache

NEW_TOKENS, ROUNDS = 32, 7


class Shape(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int


LLAMA_8B = Shape(128256, 4096, 14336, 32, 32, 8)
SMALL = Shape(4096, 512, 1792, 4, 4, 1)
TINY = Shape(4096, 8, 8, 1, 1, 1)


def random_model(shape: Shape, device: str) -> Any:
    config = transformers.LlamaConfig(**shape._asdict(), max_position_embeddings=1 << 17)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def milliseconds(work: Callable[..., Any], *arguments: Any) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work(*arguments)
    wait()
    return 1e3 * (time.perf_counter() - start)


def first_token(model: Any, held: int, codec: str | None) -> dict[str, str]:
    """Each round has a prompt of its own, and the pool has room for about two. The first round only warms up."""

    def generate(prompt: torch.Tensor, cache: Any = None) -> torch.Tensor:
        options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
        mask = torch.ones_like(prompt)
        return model.generate(prompt, attention_mask=mask, cache=cache, max_new_tokens=1, **options).logits[0]

    config, rounds = model.config, []
    token_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    with PrefixCache(model, 2 * held * token_bytes, codec=codec) as prefixes:
        for _ in range(1 + ROUNDS):
            prompt = torch.randint(config.vocab_size, (1, held + NEW_TOKENS), device=model.device)
            unbroken = transformers.DynamicCache(config=config)
            generate(prompt[:, :held], unbroken)
            times = {
                "store": milliseconds(prefixes.store, prompt, unbroken),
                "load": milliseconds(prefixes.load, prompt),
                "hit": milliseconds(lambda prompt: generate(prompt, prefixes.load(prompt)), prompt),
                "recomputed": milliseconds(generate, prompt),
            }
            rounds.append(times)
        is_equal = torch.equal(generate(prompt, prefixes.load(prompt)), generate(prompt, unbroken))
        if prefixes.stats.hit_tokens != held * (2 * len(rounds) + 1):
            raise SystemExit(f"Not every load was a whole hit: {prefixes.stats}")
    medians = {name: statistics.median(times[name] for times in rounds[1:]) for name in rounds[0]}
    return {name: f"{median:.1f}" for name, median in medians.items()} | {
        "times sooner": f"{medians['recomputed'] / medians['hit']:.1f}",
        "logits": "equal" if is_equal else "differ",
    }


def lookup(tables: Tables) -> None:
    """A token's KV is 32 bytes, so that finding it is most of a load. All prompts share their first 100 tokens."""
    model, lengths = random_model(TINY, "cpu"), (256, 2048, 16384)

    def stored(prefixes: PrefixCache, length: int) -> torch.Tensor:
        prompt = torch.cat([torch.arange(100), torch.randint(4096, (length - 100,))])
        rows = torch.zeros(1, 1, length, 8, dtype=torch.bfloat16)
        prefixes.store(prompt, transformers.DynamicCache([(rows, rows)]))
        return prompt

    loads = {}
    for size in (20_000, 1_000_000):
        prefixes = PrefixCache(model, 64 << 20)
        prompts = [stored(prefixes, length) for length in lengths]
        while prefixes.stats.tokens < size:
            stored(prefixes, 256)
        loads |= {(f"{size:,}", f"{len(prompt):,}"): (prefixes.load, prompt) for prompt in prompts}
    rounds = [{cell: milliseconds(*load) for cell, load in loads.items()} for _ in range(101)]
    for size, length in loads:
        median = statistics.median(times[size, length] for times in rounds)
        tables["A load's milliseconds, by the tokens held and the prompt's"][size][length] = f"{median:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["first-token", "lookup"])
    parser.add_argument("--small", action="store_true", help="a small model and 1,024 tokens, which a CPU can run")
    parser.add_argument("--codec", action="append", default=[], help="also time a pool with this codec")
    arguments, tables = parser.parse_args(), Tables()
    torch.manual_seed(0)

    if arguments.what == "lookup":
        lookup(tables)
    elif not (arguments.small or torch.cuda.is_available()):
        parser.error("there is no GPU; give --small")
    else:
        shape, held = (SMALL, 1024) if arguments.small else (LLAMA_8B, 8192)
        model = random_model(shape, "cuda" if torch.cuda.is_available() else "cpu")
        title = f"Milliseconds on {model.device}, with {held:,} tokens held and {NEW_TOKENS} new"
        for codec in (None, *arguments.codec):
            tables[title][codec or "plain"] = first_token(model, held, codec)
    print(tables)


if __name__ == "__main__":
    main()
