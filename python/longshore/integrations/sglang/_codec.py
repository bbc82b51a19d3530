"""Which pools a codec may change, and what their rows are made of."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from longshore import kv
from longshore.integrations._codecs import LOSSY
from longshore.integrations.sglang import _sglang
from longshore.integrations.sglang._settings import CODEC

_INDEXER = "an indexer's keys choose which tokens are read"
_SCALED = "its values are quantised already, under scales"
_STATE = "it holds state, not keys and values"
_KEPT_EXACT = {
    **dict.fromkeys(("dsa", "qsa", "k_only", "nvfp4_index"), _INDEXER),
    **dict.fromkeys(("mxfp8", "nvfp4"), _SCALED),
    **dict.fromkeys(("mamba", "v4_state"), _STATE),
    **dict.fromkeys(("v4_paged", "envelope"), "its pages mix values with other bytes"),
}

_TYPES = ("bfloat16", "float16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
# Under any other `--kv-cache-dtype`, a buffer's type need not say what its bytes mean.
_UNSCALED_CACHES = (None, "auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
# A latent in fp8 may have a float32 scale for each so many values.
_SCALED_VALUES = 128

_MUCH_MEMORY = 1 << 36


class Coding(NamedTuple):
    """How one pool is coded."""

    codec: Any
    layers: list[tuple[Any, ...]]
    fields: list[tuple[str, ...]]
    page: int
    ranks: int
    """How many ranks divide the tokens of one of SGLang's pages among them."""
    order: str
    """Of a page's tokens and heads on the device, which its rows do not tell."""

    def slots_in(self, nbytes: int) -> int:
        return kv.HostPool.slots_for(self.layers, nbytes, page_slots=self.page, codec=self.codec, fields=self.fields)

    def saves_memory(self) -> bool:
        return self.slots_in(_MUCH_MEMORY) > kv.HostPool.slots_for(self.layers, _MUCH_MEMORY, page_slots=self.page)


def check(codec: Any) -> None:
    """Raises unless Longshore has such a codec, and this SGLang has what its pools need."""
    try:
        kv.HostPool.slots_for([torch.zeros(1, 64, dtype=torch.bfloat16, device="cpu")], 0, codec=codec)
    except ValueError as cause:
        raise ValueError(f"{CODEC}: {str(cause).removeprefix('codec: ')}") from None
    if misfits := list(_sglang.codec_misfits()):
        raise ValueError(f"{CODEC} cannot be used with this SGLang: {'; '.join(misfits)}")


def coding(codec: str, kind: str, arguments: Mapping[str, Any], caches: Sequence[Any]) -> Coding | str:
    """How to code a pool, or why it stays plain. Only the `caches` know their types: a pool gets fp8 as bytes."""
    if kind in _KEPT_EXACT and codec not in LOSSY:
        return "only pools of plain keys and values, or of latents, are coded"
    if reason := _KEPT_EXACT.get(kind) or _unfit_server():
        return reason
    if not caches:
        return "it is a separate draft model's, or its size is not its own"
    layers: list[tuple[Any, ...]] = []
    fields: list[tuple[str, ...]] = []
    ranks, infos = arguments.get("dcp_size", 1), (arguments["buffer_info"], *arguments["draft_buffer_infos"])
    page = arguments["page_size"] // ranks
    for cache, info in zip(caches, infos, strict=True):
        values = str(cache.dtype).removeprefix("torch.")
        if values not in _TYPES or cache.dtype.itemsize != info.dtype.itemsize:
            return f"its values are {values}"
        if kind == "mha":
            own, texts = _heads(info, page), (f"{info.head_dim} {values}", f"{info.v_head_dim} {values}")
            fields += [texts] * len(own)
        elif text := _latent_fields(info, values):
            own = [(buffer[:page],) for buffer in info.buffers]
            fields += [(text,)] * len(own)
        else:
            return f"Longshore does not know what its rows of {info.kv_cache_dim} {values} are made of"
        layers += own
    order = "+".join(info.buffers.layout.value for info in infos) if kind == "mha" else kind
    found = Coding(codec, layers, fields, page, ranks, order)
    return found if found.saves_memory() else f"{codec} would not make its rows of {fields[0][0]} smaller"


def _unfit_server() -> str | None:
    if (named := _sglang.server_argument("model", "kv_cache_dtype")) not in _UNSCALED_CACHES:
        return f"its values are {named}"
    if _sglang.server_argument("parallel", "enable_kv_cache_sharding"):
        return "its pages are sharded among the ranks"
    return None


def _heads(info: Any, page: int) -> list[tuple[Any, ...]]:
    """Where a page's heads come before its tokens, a row has several tokens, but each head of it is still one's."""
    return [
        (keys.view(-1, info.head_num, info.head_dim)[:page], values.view(-1, info.head_num, info.v_head_dim)[:page])
        for keys, values in zip(info.buffers.k, info.buffers.v, strict=True)
    ]


def _latent_fields(info: Any, values: str) -> str | None:
    latent, rotary = info.kv_lora_rank, info.qk_rope_head_dim
    scale_bytes = 4 * (latent // _SCALED_VALUES)
    if info.kv_cache_dim == latent + rotary:
        parts = [(latent, values), (rotary, values)]
    elif info.packed_fp8 and info.kv_cache_dim == latent + scale_bytes + 2 * rotary:
        parts = [(latent, values), (scale_bytes, "bytes"), (rotary, "bfloat16")]
    else:
        return None
    return ", ".join(f"{count} {kind}" for count, kind in parts if count)
