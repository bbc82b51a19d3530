"""The fixed KV workloads, which `longshore bench kv` runs too."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np

POOL_TOKENS = 32768
BULK_TOKENS = 8192
RUN_TOKENS = 256


class Case(NamedTuple):
    name: str
    layers: int
    buffers_per_layer: int
    row_bytes: int
    page_tokens: int
    dtype: str

    @property
    def token_bytes(self) -> int:
        return self.layers * self.buffers_per_layer * self.row_bytes

    def random_pages(self, tokens: int, seed: int, of: int = POOL_TOKENS) -> np.ndarray:
        pages = np.random.default_rng(seed).permutation(of // self.page_tokens)[: tokens // self.page_tokens]
        return (pages[:, None] * self.page_tokens + np.arange(self.page_tokens)).ravel()

    def as_in_a_server(self, tokens: int, seed: int) -> np.ndarray:
        """Random pages too, but one-token pages come in runs."""
        runs = self._replace(page_tokens=RUN_TOKENS) if self.page_tokens == 1 else self
        return runs.random_pages(POOL_TOKENS, seed)[:tokens]


def _read() -> list[Case]:
    table = Path(__file__).parent.parent / "crates/longshore/src/command/bench/kv/cases.csv"
    rows = csv.DictReader(table.read_text().splitlines())
    return [Case(row["name"], *(int(row[field]) for field in Case._fields[1:-1]), row["dtype"]) for row in rows]


CASES = _read()
