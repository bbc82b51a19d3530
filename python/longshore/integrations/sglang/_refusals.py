"""Which pools stay SGLang's own, judged before they are built, from the arguments of their `__init__`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from longshore.integrations.sglang import _sglang
from longshore.integrations.sglang._layouts import LAYOUTS


def refusal(cls: type, arguments: Mapping[str, Any]) -> str | None:
    """Why SGLang's own code must carry this pool, if it must."""
    if cls not in _sglang.KINDS:
        return "its class has transfers of its own"
    if misfits := list(_sglang.pool_misfits(cls)):
        return "; ".join(misfits)
    if _sglang.server_argument("memory", "enable_hisparse"):
        return "HiSparse copies from it by itself"
    if arguments["layout"] not in LAYOUTS:
        return f"its layout is {arguments['layout']}"
    if reason := _refusal_of_kind(_sglang.KINDS[cls].name, arguments):
        return reason
    device = cache_device(cls, arguments)
    if device is None:
        return "it has no layers on this rank"
    if device.type not in ("cuda", "cpu"):
        return f"its cache is on {device}"
    return "its memory is not pinned" if device.type == "cuda" and not arguments["pin_memory"] else None


def _refusal_of_kind(kind: str, arguments: Mapping[str, Any]) -> str | None:
    info: Any = arguments.get("buffer_info")
    if isinstance(info, _sglang.AllocatorOnly) or arguments.get("is_dummy"):
        return "it holds no data on this rank"
    match kind:
        case "mla" if not isinstance(info.buffers, tuple):
            return "its cache is split into K and V"
        case "mha" | "mxfp8" if info.transfer_buffers is not None:
            return "its cache may move"
        case "mha" | "mxfp8" if info.buffers.layout.value not in ("nhd", "hnd"):
            return f"its cache's layout is {info.buffers.layout.value}"
        case "mamba" if any(_is_transposed(layer) for state in (info.temporal, *info.conv) for layer in state):
            return "its states are transposed"
    return None


def _is_transposed(state: Any) -> bool:
    """SGLang would keep its bytes in the device's order, and we in the order of its axes."""
    return bool(state.stride(0) == state.shape[1:].numel() and not state.is_contiguous())


def cache_device(cls: type, arguments: Mapping[str, Any]) -> Any:
    """None if the cache has no layers."""
    buffers: Sequence[Any]
    match _sglang.KINDS[cls].name:
        case "envelope":
            return torch.device(arguments["device_pool"].device)
        case "v4_paged":
            buffers = arguments["device_buffers"]
        case "v4_state":
            buffers = [info.pages for info in arguments["state_infos"]]
        case "mha" | "mxfp8":
            buffers = arguments["buffer_info"].buffers.k
        case "mamba":
            buffers = arguments["buffer_info"].temporal
        case "nvfp4" | "nvfp4_index":
            buffers = arguments["buffer_info"].rows
        case _:
            buffers = arguments["buffer_info"].buffers
    return buffers[0].device if len(buffers) else None
