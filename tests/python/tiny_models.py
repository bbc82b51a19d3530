"""Language models that run in milliseconds, for the prefix cache's tests."""

import torch
import transformers

WINDOW = 12
_SIZES = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
_SIZES |= dict(num_key_value_heads=2, head_dim=16, pad_token_id=0, bos_token_id=None, eos_token_id=None)
_KINDS = {
    "full": ("llama", {}),
    "sliding": ("mistral", dict(sliding_window=WINDOW)),
    "mixed": ("gemma3_text", dict(sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])),
    "latent": (
        "deepseek_v3",
        dict(kv_lora_rank=24, q_lora_rank=8, qk_rope_head_dim=16, qk_nope_head_dim=8, v_head_dim=8),
    ),
    "recurrent": ("lfm2", dict(layer_types=["conv", "full_attention"])),
}
TOKEN_BYTES = 2 * 2 * 2 * 16 * 4


def tiny(kind="full", seed=0, dtype=torch.float32, **settings):
    name, own = _KINDS[kind]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(name, **_SIZES | own | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def ids(count, first=1):
    """Prompts with one `first` are prefixes of each other, and others share no token."""
    return [first, *torch.randint(1, 64, (4096,), generator=torch.Generator().manual_seed(first)).tolist()][:count]


@torch.no_grad()
def run(model, tokens, cache=None):
    """The cache, after the model has seen those of `tokens` that it lacked."""
    cache = transformers.DynamicCache(config=model.config) if cache is None else cache
    model(torch.tensor([tokens[int(cache.get_seq_length()) :]], device=model.device), cache=cache)
    return cache


def keep(prefixes, model, tokens):
    return prefixes.store(tokens, run(model, tokens))


@torch.no_grad()
def held(prefixes, model, tokens):
    """How many of `tokens` a load gives, once the logits that follow from it are shown to be right."""
    prompt = torch.tensor([[*tokens, 0]], device=model.device)
    cache = prefixes.load(prompt)
    length = cache.get_seq_length()
    logits = model(prompt[:, length:], cache=cache).logits
    torch.testing.assert_close(logits, model(prompt).logits[:, length:], atol=1e-5, rtol=0)
    return length
