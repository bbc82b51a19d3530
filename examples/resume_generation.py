"""Parks a language model's KV cache in host memory, wipes it, fetches it back, and goes on generating.

    pip install torch transformers
    python examples/resume_generation.py [--model NAME | --random-weights]

It runs on the GPU if there is one, and checks that every logit equals that of an unbroken run.
"""

import argparse
import sys
from typing import Any

import torch
import transformers

from longshore import kv

PROMPT = "A longshoreman is a worker who loads and unloads ships. The hardest part of the job is"
NEW_TOKENS = 16
POOL_SLOTS = 4096


def random_model() -> Any:
    """SmolLM2-135M's architecture, for a machine that cannot download its weights."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    return transformers.LlamaForCausalLM(config)


def generate(model: Any, cache: Any, token: torch.Tensor) -> torch.Tensor:
    """The logits of each of the next tokens, chosen greedily."""
    logits = []
    for _ in range(NEW_TOKENS):
        logits.append(model(token, past_key_values=cache).logits[0, -1])
        token = logits[-1].argmax().view(1, 1)
    return torch.stack(logits)


def park_and_fetch(cache: Any) -> None:
    # The cache is (batch, head, token, width). Longshore wants the token first; a view is enough.
    layers = [(layer.keys[0].transpose(0, 1), layer.values[0].transpose(0, 1)) for layer in cache.layers]
    tokens = torch.arange(cache.get_seq_length())
    slots = torch.randperm(POOL_SLOTS)[: len(tokens)]

    with kv.HostPool(layers, slots=POOL_SLOTS) as pool:
        pool.save(tokens, slots)
        for layer in cache.layers:
            layer.keys.fill_(torch.nan)
            layer.values.fill_(torch.nan)
        transfer = pool.load(tokens, slots)
        transfer.synchronize()
    print(f"Parked {len(tokens)} tokens, wiped them, and fetched {transfer.bytes:,} bytes back.")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    arguments = parser.parse_args()

    if arguments.random_weights:
        model, tokenizer, prompt = random_model(), None, torch.randint(49152, (1, 24))
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model, prompt = model.to(device, dtype).eval(), prompt.to(device)

    unbroken = generate(model, model(prompt[:, :-1], use_cache=True).past_key_values, prompt[:, -1:])
    cache = model(prompt[:, :-1], use_cache=True).past_key_values
    park_and_fetch(cache)
    resumed = generate(model, cache, prompt[:, -1:])

    if tokenizer:
        print(PROMPT + tokenizer.decode(resumed.argmax(dim=1)))
    if not torch.equal(resumed, unbroken):
        sys.exit("The logits differ from those of an unbroken run.")
    print(f"All {resumed.numel():,} logits on {device} equal those of an unbroken run.")


if __name__ == "__main__":
    main()
