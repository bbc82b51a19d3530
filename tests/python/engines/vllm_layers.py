"""Layers as models declare them to vLLM, and what their kernels would write in a page."""

import dataclasses
from types import SimpleNamespace

import torch
import vllm_rig  # noqa: F401
from vllm.v1 import kv_cache_interface as kinds
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCK_TOKENS = 16
BF16, EXACT = torch.bfloat16, torch.uint8


@dataclasses.dataclass
class Layer:
    """`parts` are the counts and the types that one token has in one head."""

    parts: list
    spec: dict
    kind: str = "Attention"
    window: int | None = None
    cache_dtype: str = "auto"
    backend: str = "FLASH_ATTN"

    def declared(self):
        spec, window = {"block_size": BLOCK_TOKENS, **self.spec}, {"sliding_window": self.window} if self.window else {}
        if not hasattr(kinds, "KVCacheLayerConfig"):
            kind = "SlidingWindow" if window else "FullAttention" if self.kind == "Attention" else self.kind
            return getattr(kinds, f"{kind}Spec")(**spec, **window)
        manager = "SlidingWindow" if window else "Mamba" if self.kind == "Mamba" else "FullAttention"
        return getattr(managers, f"{manager}Manager").layer_config(getattr(kinds, f"{self.kind}Spec")(**spec), **window)

    def module(self):
        backend = SimpleNamespace(get_name=lambda: self.backend)
        return SimpleNamespace(kv_cache_dtype=self.cache_dtype, get_attn_backend=lambda: backend)

    def page(self, heads, seed):
        """Bytes. Neighbouring parts differ so much in size that a tile with values of two would lose the smaller."""
        generator, parts = torch.Generator().manual_seed(seed), []
        for count, dtype in self.parts:
            shape = (heads, BLOCK_TOKENS, count)
            if dtype == EXACT:
                parts.append(torch.randint(256, shape, generator=generator, dtype=EXACT))
                continue
            sizes = 32.0 ** torch.randint(2, (heads, BLOCK_TOKENS, 1), generator=generator)
            values = torch.randn(shape, generator=generator) * sizes
            if dtype.itemsize == 1:  # Each of these is a NaN in another fp8.
                values[0, 0, 0], values[0, 1, 0] = torch.finfo(dtype).max, -0.0
            parts.append(values.to(dtype).view(EXACT))
        return torch.cat(parts, dim=2)

    def error(self, found, written):
        """The worst of any part of any token and head. Exact parts must be equal."""
        widths, errors = [count * dtype.itemsize for count, dtype in self.parts], [0.0]
        for (_, dtype), *pair in zip(self.parts, found.split(widths, 2), written.split(widths, 2), strict=True):
            if dtype == EXACT:
                assert torch.equal(*pair), "exact bytes have changed"
                continue
            ours, theirs = (part.contiguous().view(dtype).float() for part in pair)
            errors.append(((ours - theirs).norm(dim=2) / theirs.norm(dim=2)).nan_to_num(torch.inf).max().item())
        return max(errors)


def attention(key=64, value=64, heads=2, dtype=BF16, window=None, **spec):
    spec = dict(num_kv_heads=heads, head_size=key, head_size_v=value, dtype=dtype, **spec)
    return Layer([(key, dtype), (value, dtype)], spec, window=window)


def quantised(cache_dtype, written, backend="FLASH_ATTN", **spec):
    layer = attention(dtype=torch.uint8, kv_quant_mode=kinds.get_kv_quant_mode(cache_dtype), **spec)
    parts = [(spec["state_content_bytes"], EXACT)] if written == EXACT and spec else [(64, written)] * 2
    return dataclasses.replace(layer, parts=parts, cache_dtype=cache_dtype, backend=backend)


def mla(cache_dtype="auto", parts=((512, BF16), (64, BF16)), **spec):
    spec |= dict(num_kv_heads=1, max_tp_shards=1, head_size=576, cache_dtype_str=cache_dtype)
    spec |= dict(
        dtype=BF16 if cache_dtype == "auto" else torch.uint8, kv_quant_mode=kinds.get_kv_quant_mode(cache_dtype)
    )
    return Layer(list(parts), spec, "MLAAttention", cache_dtype=cache_dtype)


def ds_mla():
    return mla("fp8_ds_mla", [(512, torch.float8_e4m3fn), (16, EXACT), (64, BF16)], state_content_bytes=656)


def indexer(width=132, dtype=torch.uint8, **spec):
    spec |= dict(num_kv_heads=1, max_tp_shards=1, head_size=width, dtype=dtype)
    return Layer([(width * dtype.itemsize, EXACT)], spec, "MLAAttention")


def recurrent(page_bytes):
    return Layer([], dict(shapes=((page_bytes // 4,),), dtypes=(BF16,), page_size_padded=page_bytes), "Mamba")
