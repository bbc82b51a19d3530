"""Timing on a GPU. Rivals take turns, because the card's clock and the link both drift."""

import collections
import statistics
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]


def event() -> torch.cuda.Event:
    marker = torch.cuda.Event(enable_timing=True)
    marker.record()
    return marker


def stream_seconds(work: Work) -> float:
    start = event()
    work()
    end = event()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def wall_seconds(work: Work) -> float:
    """From the Python call to an idle GPU."""
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def in_turns(rivals: dict[str, Work], rounds: int, timer: Callable[[Work], float] = stream_seconds) -> dict[str, float]:
    """Each rival's median, after a round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, work in rivals.items():
            torch.cuda.synchronize()
            times[name].append(timer(work))
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


class Link:
    """One large pinned copy each way."""

    BYTES = 1 << 30

    def __init__(self) -> None:
        self._on_gpu = torch.randint(0, 256, (self.BYTES,), dtype=torch.uint8, device="cuda")
        self._pinned = self._on_gpu.cpu().pin_memory()

    def inward(self) -> None:
        self._on_gpu.copy_(self._pinned, non_blocking=True)

    def outward(self) -> None:
        self._pinned.copy_(self._on_gpu, non_blocking=True)


class Tables(collections.defaultdict):
    """Cells by table, case and column, which print as Markdown."""

    def __init__(self) -> None:
        super().__init__(lambda: collections.defaultdict(dict))

    def __str__(self) -> str:
        lines = []
        for title, rows in self.items():
            columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
            lines += ["", title, "", f"| case | {' | '.join(columns)} |", "|" + "---|" * (len(columns) + 1)]
            lines += [f"| {name} | {' | '.join(cells.get(c, '') for c in columns)} |" for name, cells in rows.items()]
        return "\n".join(lines)


class Model:
    """Matrix products of an 8B model's MLP, replayed as a graph for some tens of milliseconds."""

    def __init__(self, weights: list[torch.Tensor], tokens: int, replays: int, rest_seconds: float) -> None:
        self._input = torch.randn(tokens, 4096, device="cuda", dtype=torch.bfloat16)
        self._weights, self._replays, self._rest_seconds = weights, replays, rest_seconds
        self._graph, self._side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        self._step()
        with torch.cuda.graph(self._graph):
            self._step()

    @classmethod
    def decode_and_prefill(cls) -> dict[str, "Model"]:
        weights = [torch.randn(14336, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(16)]
        # Prefill runs into the card's power limit, and would be slower for whoever follows it closely.
        return {"decode": cls(weights, 32, 50, 0), "prefill": cls(weights, 4096, 3, 0.1)}

    def _step(self) -> None:
        for weight in self._weights:
            self._input @ weight.T

    def seconds_beside(self, transfer: Work) -> float:
        """The model's time while `transfer` is repeated without a pause on another stream."""
        time.sleep(self._rest_seconds)
        with torch.cuda.stream(self._side):
            transfer()
        start = event()
        for _ in range(self._replays):
            self._graph.replay()
        end = event()
        with torch.cuda.stream(self._side):
            before = event()
            while not end.query():
                transfer()
                before.synchronize()
                before = event()
        self._side.synchronize()  # The caller may go on to change the cache.
        return start.elapsed_time(end) / 1e3

    def slowdowns(self, transfers: dict[str, Work], rounds: int) -> dict[str, float]:
        seconds = in_turns({"alone": lambda: time.sleep(0.001), **transfers}, rounds, self.seconds_beside)
        return {name: seconds[name] / seconds["alone"] for name in transfers}
