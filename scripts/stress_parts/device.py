"""Arrays and streams on the GPU, the virtual GPU or the CPU, whichever torch has.

Nothing here runs a kernel of torch's: the virtual GPU has none, and a real one may lack the memory to load it.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

ON_GPU = torch.cuda.is_available()
IS_REAL_TORCH = hasattr(torch, "randn")
OUT_OF_MEMORY = MemoryError, torch.OutOfMemoryError


@dataclass(frozen=True)
class Size:
    width: int  # of a row, in bf16 values
    slots: int  # for each thread
    most_ids: int
    large_layers: int
    large_slots: int


SMALL = Size(width=128, slots=24, most_ids=300, large_layers=9, large_slots=24)
# On a GPU, half of the large slots outgrow the staging memory, and load in eight groups.
FULL = Size(width=8192, slots=128, most_ids=100_000, large_layers=12, large_slots=1536 if ON_GPU else 96)


def put(array: np.ndarray) -> Any:
    """It has arrived, for every stream, when this returns."""
    return torch.from_numpy(array).to("cuda" if ON_GPU else "cpu")


def get(tensor: Any) -> np.ndarray:
    return tensor.cpu().numpy()


def new_stream() -> Any:
    """Make few: torch hands out the same 32 in turn, and one of them captures graphs."""
    return torch.cuda.Stream() if ON_GPU else None


def on(stream: Any) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.stream(stream) if ON_GPU else contextlib.nullcontext()


def bfloat16_bits(values: np.ndarray) -> np.ndarray:
    """Of finite values, rounded to the nearest even."""
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).view(np.int16)


def bfloat16_values(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.int32) << 16).view(np.float32)


def expect(condition: bool, what: str) -> None:
    if not condition:
        raise AssertionError(f"wrong result: {what}")


def expect_refusal(call: Callable[[], object]) -> None:
    with contextlib.suppress(IndexError, ValueError):
        call()
        expect(False, "bad input was accepted")
