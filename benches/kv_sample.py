"""Writes a real model's bf16 KV on real text to a file, for kv_codes.py. It needs no GPU.

python benches/kv_sample.py dist/kv-sample.pt
"""

import pydoc_data.topics
import sys

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 256


@torch.no_grad()
def main(path: str) -> None:
    text = pydoc_data.topics.topics["objects"] + pydoc_data.topics.topics["types"]  # Python's language reference
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(text[:8000], return_tensors="pt").input_ids[:, :TOKENS]
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    layers = model(tokens, use_cache=True).past_key_values.layers
    by_head = torch.stack([torch.cat([layer.keys, layer.values]) for layer in layers])
    torch.save(by_head.transpose(2, 3).flatten(2).bfloat16(), path)  # (layer, K/V, every token's values)


if __name__ == "__main__":
    main(*sys.argv[1:])
