"""Timing on a GPU. Rivals take turns, because the card's clock and the link both drift."""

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
    """Each rival's median."""
    return {name: statistics.median(seconds) for name, seconds in _turns(rivals, rounds, timer).items()}


def _turns(rivals: dict[str, Work], rounds: int, timer: Callable[[Work], float]) -> dict[str, list[float]]:
    """Each rival's times, after a round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, work in rivals.items():
            torch.cuda.synchronize()
            times[name].append(timer(work))
    return {name: seconds[1:] for name, seconds in times.items()}


class Link:
    """One large pinned copy each way."""

    BYTES = 1 << 30

    def __init__(self) -> None:
        self._on_gpu = torch.randint(0, 256, (self.BYTES,), dtype=torch.uint8, device="cuda")
        self._pinned = self._on_gpu.cpu().pin_memory()
        on_gpu, pinned = self._on_gpu.view(2, -1), self._pinned.view(2, -1)
        self._halves = (on_gpu[0], pinned[0]), (pinned[1], on_gpu[1])
        self._streams = torch.cuda.Stream(), torch.cuda.Stream()

    def inward(self) -> None:
        self._on_gpu.copy_(self._pinned, non_blocking=True)

    def outward(self) -> None:
        self._pinned.copy_(self._on_gpu, non_blocking=True)

    def both_ways(self) -> None:
        """Half of the bytes each way, at once, twice."""
        for (dst, src), stream in zip(self._halves, self._streams, strict=True):
            with torch.cuda.stream(stream):
                for _ in range(2):
                    dst.copy_(src, non_blocking=True)


def shares_of_link(link: Work, rivals: dict[str, Work], size: int, rounds: int) -> tuple[float, dict[str, float]]:
    """The link's rate, and each rival's median share of what the link gave in the same round."""
    times = _turns({"link": link, **rivals}, rounds, stream_seconds)
    rates = [Link.BYTES / seconds for seconds in times.pop("link")]
    shares = {name: [size / took / rate for took, rate in zip(own, rates, strict=True)] for name, own in times.items()}
    return statistics.median(rates), {name: statistics.median(own) for name, own in shares.items()}
