"""What the two engines' benchmarks share: a cache, the link, a model, and tables."""

import collections
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from kv_cases import CASES, POOL_TOKENS, Case
from kv_timing import Link, Model, Tables, Work, in_turns, wall_seconds

# The engines are built exactly as their tests build them.
sys.path.append(str(Path(__file__).parent.parent / "tests/python/engines"))

SMALL_TOKENS = 64
SMALLER_QUOTA = 2


class Bench:
    def __init__(self) -> None:
        most = max(case.token_bytes for case in CASES) * POOL_TOKENS
        self.memory = torch.empty(most, dtype=torch.uint8, device="cuda")
        self._link = Link()
        self._models = Model.decode_and_prefill()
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

    def slowdowns(self, case: Case, loads: dict[str, Work], saves: dict[str, Work]) -> None:
        rivals = {("load", name): work for name, work in loads.items()}
        rivals |= {("save", name): work for name, work in saves.items()}
        for phase, model in self._models.items():
            times = collections.defaultdict(list)
            for _ in range(3):
                for key, work in {None: lambda: time.sleep(0.001), **rivals}.items():
                    torch.cuda.synchronize()
                    times[key].append(model.seconds_beside(work))
            alone = statistics.median(times.pop(None))
            for (what, name), seconds in times.items():
                cell = {f"{phase}: {name}": f"{statistics.median(seconds) / alone:.3f}"}
                self.note(f"Slow-down beside a {what}", case.name, cell)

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
