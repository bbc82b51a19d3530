"""Packing and the codes on the CPU, beside a plain pool, in turns. Needs about 2 GiB."""

import statistics
import time
from typing import Any

import torch
from kv_cases import CASES
from report import Tables

from longshore import kv

TOKENS = 2048
CODES: dict[str, Any] = {"packed": {"packed": True}} | {
    name: {"codec": name} for name in ("exact", "lossy8", "lossy5", "lossy4")
}


def main() -> None:
    tables = Tables()
    for case in (case for case in CASES if case.dtype == "bf16"):
        shape = (case.layers, case.buffers_per_layer, TOKENS, case.row_bytes // 2)
        layers = [tuple(layer) for layer in torch.randn(shape, dtype=torch.bfloat16)]
        device, host = (case.random_pages(TOKENS, seed, TOKENS) for seed in (1, 2))
        options = {"plain": {}, **CODES}
        pools = {name: kv.HostPool(layers, TOKENS, case.page_tokens, **own) for name, own in options.items()}
        times: dict[tuple[str, str], list[float]] = {(name, what): [] for name in pools for what in ("save", "load")}
        for _ in range(5):
            for (name, what), seconds in times.items():
                start = time.perf_counter()
                getattr(pools[name], what)(device, host)
                seconds.append(time.perf_counter() - start)
        rates = {key: TOKENS * case.token_bytes / statistics.median(seconds) / 1e9 for key, seconds in times.items()}
        tables["Save / load: GB/s when plain, and shares of that"][case.name] = {
            "plain": f"{rates['plain', 'save']:.1f} / {rates['plain', 'load']:.1f}",
            **{
                name: " / ".join(f"{rates[name, what] / rates['plain', what]:.2f}" for what in ("save", "load"))
                for name in CODES
            },
        }
    print(tables)


if __name__ == "__main__":
    main()
