"""What the two engines' benchmarks share: a cache, the link, a model, and tables."""

import argparse
import collections
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from kv_cases import CASES, POOL_TOKENS, Case
from kv_models import Model
from kv_timing import Link, Work, in_turns, wall_seconds
from report import Tables

# The engines are built exactly as their tests build them.
sys.path.append(str(Path(__file__).parent.parent / "tests/python/engines"))

SMALL_TOKENS = 64
TURN_BYTES = 16 << 20
"""About a chat's turn."""


class Bench:
    def __init__(self) -> None:
        most = max(case.token_bytes for case in CASES) * POOL_TOKENS
        self.memory = torch.empty(most, dtype=torch.uint8, device="cuda")
        self._link = Link()
        self._models = Model.named(["layers", "decode"])
        self._tables = Tables()

    def note(self, table: str, row: str, cells: dict[str, str]) -> None:
        self._tables[table][row].update(cells)
        print(table, row, cells, file=sys.stderr, flush=True)

    def rates(self, table: str, row: str, inward: bool, size: int, rivals: dict[str, Work]) -> dict[str, float]:
        """Each rival's seconds for `size` bytes, from the Python call to an idle GPU."""
        link = self._link.inward if inward else self._link.outward
        seconds = in_turns({"link": link, **rivals}, 5, wall_seconds)
        rate = Link.BYTES / seconds.pop("link")
        cells = {name: f"{size / took / 1e9:.1f} ({size / took / rate:.3f})" for name, took in seconds.items()}
        self.note(table, row, {"link GB/s": f"{rate / 1e9:.1f}", **cells})
        return seconds

    def small_loads(self, case: Case, rivals: dict[str, Work]) -> dict[str, float]:
        seconds = in_turns(rivals, 31, wall_seconds)
        cells = {name: f"{took * 1e6:.0f}" for name, took in seconds.items()}
        self.note(f"Load of {SMALL_TOKENS} tokens, microseconds", case.name, cells)
        return seconds

    def slowdowns(self, case: Case, what: str, rivals: dict[str, Work]) -> None:
        for phase, model in self._models.items():
            times = in_turns({"alone": None, **rivals}, 3, lambda work, model=model: model.run(work)[0])
            cells = {f"{phase}: {name}": f"{times[name] / times['alone']:.3f}" for name in rivals}
            self.note(f"Slow-down beside a {what}", case.name, cells)

    def turns(self, case: Case, what: str, size: int, rivals: dict[str, Callable[[], float]]) -> None:
        """One transfer at a time, beside decode. A rival waits for its end, and returns the engine's own timing."""
        decode, times = self._models["decode"], collections.defaultdict(list)
        for _ in range(4):
            _, end = decode.start()
            with torch.cuda.stream(decode.side):
                while not end.query():
                    for name, transfer in rivals.items():
                        start = time.perf_counter()
                        times[f"{name}, by the engine"].append(transfer())
                        times[name].append(time.perf_counter() - start)
        cells = {name: f"{size / statistics.median(seconds) / 1e9:.1f}" for name, seconds in sorted(times.items())}
        self.note(f"A {what} of 16 MiB beside decode", case.name, cells)

    def check(self, case: Case, name: str, rows: Callable[[int], torch.Tensor], save: Work, load: Work) -> None:
        """`rows(seed)` are the cache's rows at a set of random pages: 3 is what is saved, and 1 what is loaded."""
        self.memory[: case.token_bytes * POOL_TOKENS].view(torch.int64).random_(-(2**63), None)
        saved = rows(3)
        for work in (save, load):
            work()
            torch.cuda.synchronize()
        if not torch.equal(rows(1), saved):
            raise SystemExit(f"{case.name}: {name} brought back wrong bytes")

    def print(self) -> None:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Rates are GB/s (share of the link).")
        print(self._tables)


def turn_tokens(case: Case) -> int:
    return round(TURN_BYTES / case.token_bytes / case.page_tokens) * case.page_tokens


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES], help="run only this case")
    parser.add_argument("--quick", action="store_true", help="leave out what bulk transfers cost the model")
    return parser
