"""The kinds of pool, and rows for which it is known what each kind gives back."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from longshore import kv

from .device import IS_REAL_TORCH, ON_GPU, bfloat16_bits, bfloat16_values, expect

LOSSY_ERRORS = {"lossy8": 0.006, "lossy5": 0.05, "lossy4": 0.095}


@dataclass(frozen=True)
class Kind:
    """A pool's options."""

    layout: str = "page_first"
    page_slots: int = 1
    packed: bool = False
    codec: str | None = None
    fields: str | None = None
    carrier: str | None = None

    def __str__(self) -> str:
        return f"Kind({', '.join(f'{k}={v!r}' for k, v in vars(self).items() if v != getattr(Kind, k))})"

    @property
    def code(self) -> tuple[Any, ...]:
        """Pools with the same one take each other's exports."""
        return self.packed, self.codec, self.fields

    @property
    def has_pages(self) -> bool:
        return not self.packed and self.codec != "exact"


FORMATS = [
    Kind(),
    Kind("layer_first"),
    Kind("page_major"),
    Kind("page_major", 4),
    Kind(packed=True),
    Kind(codec="exact"),
    Kind(codec="exact", page_slots=4),
    Kind(codec="lossy8", page_slots=4),
    Kind(codec="lossy5"),
    Kind(codec="lossy4", page_slots=8),
]
if IS_REAL_TORCH:  # These have a dozen kernels of their own, and the virtual GPU takes seconds to build each.
    FORMATS += [
        Kind(codec="exact", page_slots=8, fields="64 bfloat16, 128 bytes"),
        Kind(codec="lossy4", page_slots=4, fields="64 float8_e4m3fn, 64 bytes, 64 float16"),
    ]
CARRIERS = [None, "kernel", "copy_engine"] if ON_GPU else [None]
KINDS = [replace(kind, carrier=carrier) for kind in FORMATS for carrier in CARRIERS]

# The numbers of a sample's rows. Row 0 is zeros, as a slot that was never saved.
LIKE_A_MODELS, RANDOM_BITS, ANY_ROWS = range(1, 128), range(128, 256), range(256)


def each_format(turn: int) -> list[Kind]:
    """The carriers take turns, so that every kind comes up in as many turns as there are carriers."""
    return [replace(kind, carrier=CARRIERS[(turn + n) % len(CARRIERS)]) for n, kind in enumerate(FORMATS)]


class Sample:
    """All the rows that are ever saved, so that a row's number tells what a slot holds."""

    def __init__(self, width: int) -> None:
        rng = np.random.default_rng(width)
        self.rows = rng.integers(-(1 << 15), 1 << 15, (len(ANY_ROWS), width), dtype=np.int16)
        self.rows[0] = 0
        self.rows[LIKE_A_MODELS] = bfloat16_bits(rng.standard_normal((len(LIKE_A_MODELS), width)))
        self._lossy = {kind.code: self._through_the_cpu(kind) for kind in FORMATS if kind.codec in LOSSY_ERRORS}

    def after(self, kind: Kind) -> np.ndarray:
        """The rows as such a pool gives them back, in every bit."""
        return self._lossy.get(kind.code, self.rows)

    def _through_the_cpu(self, kind: Kind) -> np.ndarray:
        """Every device codes as the CPU does, so an undisturbed pool there is the measure of all others."""
        rows, fields = self.rows.copy(), kind.fields or f"{self.rows.shape[1]} bfloat16"
        with kv.HostPool([rows], len(rows), codec=kind.codec, fields=fields) as pool:
            pool.save(ANY_ROWS, ANY_ROWS).synchronize()
            rows[:] = -1
            pool.load(ANY_ROWS, ANY_ROWS).synchronize()
        if not kind.fields:
            before, after = (bfloat16_values(bits[LIKE_A_MODELS]) for bits in (self.rows, rows))
            error = np.sqrt(np.square(after - before).sum() / np.square(before).sum())
            expect(0.6 < error / LOSSY_ERRORS[kind.codec] < 1.1, f"{kind} has an error of {error}")
        return rows


sample_of = functools.cache(Sample)
