"""Export and import, checksum included, beside one memcpy of as many bytes, in turns. Needs about 2 GiB.

An export makes a new `bytes`, so its memcpy does too. An import writes memory that is there, and so does its memcpy.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from kv_cases import CASES, Case
from report import Tables

from longshore import kv

POOL_TOKENS = 2048
CODES: dict[str, Any] = {
    "page_first": {},
    "page_major": {"layout": "page_major"},
    "packed": {"packed": True},
    "exact": {"codec": "exact"},
    "lossy8": {"codec": "lossy8"},
    "lossy4": {"codec": "lossy4"},
}


def run(pool: kv.HostPool, case: Case, tokens: int) -> str:
    """Each call takes other slots and other bytes than the last, so that neither side lives in the CPU's caches."""
    parts = np.split(case.random_pages(POOL_TOKENS, 1, POOL_TOKENS), POOL_TOKENS // tokens)
    exports = [pool.export_slots(slots) for slots in parts]
    arrays = [np.frombuffer(data, np.uint8) for data in exports]
    copies = [array.copy() for array in arrays]
    rivals: list[Callable[[int], object]] = [
        lambda n: pool.export_slots(parts[n]),
        lambda n: copies[n].tobytes(),
        lambda n: pool.import_slots(parts[n], exports[n]),
        lambda n: np.copyto(copies[n], arrays[n]),
    ]
    rates = [0.0] * len(rivals)
    for _ in range(7):
        for number, rival in enumerate(rivals):
            start = time.perf_counter()
            for n in range(len(parts)):
                rival(n)
            rates[number] = max(rates[number], sum(map(len, exports)) / (time.perf_counter() - start) / 1e9)
    return f"{rates[0] / rates[1]:.2f} of {rates[1]:.1f} / {rates[2] / rates[3]:.2f} of {rates[3]:.1f}"


def main() -> None:
    tables = Tables()
    for case in (case for case in CASES if case.dtype == "bf16" and case.page_tokens > 1):
        shape = (case.layers, case.buffers_per_layer, 64, case.row_bytes // 2)
        layers = [tuple(layer) for layer in torch.randn(shape, dtype=torch.bfloat16)]
        for name, options in CODES.items():
            with kv.HostPool(layers, POOL_TOKENS, case.page_tokens, **options) as pool:
                pool.save(np.arange(POOL_TOKENS) % 64, range(POOL_TOKENS))
                for tokens in (64, POOL_TOKENS):
                    title = f"Export / import of {tokens} tokens a call, as shares of memcpy's GB/s"
                    tables[title][case.name][name] = run(pool, case, tokens)
    print(tables)


if __name__ == "__main__":
    main()
