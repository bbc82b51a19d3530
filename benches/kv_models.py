"""Stand-ins for a running model, with an 8B model's shapes, and timing transfers beside them."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from kv_timing import Link, Work, event, stream_seconds
from torch.nn import functional

HIDDEN, INNER, HEADS, KV_HEADS, HEAD = 4096, 14336, 32, 8, 128


class Beside(NamedTuple):
    share: float
    """The transfer's rate while the model ran, over the link's."""
    slowdown: float
    """The model's time, over its time alone."""


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _products(weights: list[torch.Tensor], tokens: int) -> Work:
    x = _random(tokens, HIDDEN)

    def step() -> None:
        for weight in weights:
            x @ weight.T

    return step


def _layers(weights: list[torch.Tensor], tokens: int) -> Work:
    """Whole transformer layers. Their kernels are cut for all multiprocessors, so they miss a few far more."""
    x, qkv, out = _random(tokens, HIDDEN), _random((HEADS + 2 * KV_HEADS) * HEAD, HIDDEN), _random(HIDDEN, HIDDEN)

    def step() -> None:
        for gate, up, down in zip(weights[0::3], weights[1::3], weights[2::3], strict=False):
            heads = (functional.rms_norm(x, [HIDDEN]) @ qkv.T).view(1, tokens, -1, HEAD).transpose(1, 2)
            q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
            seen = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            y = functional.rms_norm(x + seen.transpose(1, 2).reshape(tokens, HIDDEN) @ out.T, [HIDDEN])
            (functional.silu(y @ gate.T) * (y @ up.T)) @ down

    return step


class Model:
    """A step that is replayed as a graph, for about a tenth of a second."""

    NAMES = ("layers", "prefill", "decode")

    def __init__(self, step: Work, replays: int, rest_seconds: float) -> None:
        self._step, self._replays, self._rest_seconds = step, replays, rest_seconds
        self._graph, self.side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        step()
        with torch.cuda.graph(self._graph):
            step()

    @classmethod
    def named(cls, names: Iterable[str]) -> dict[str, "Model"]:
        weights = [_random(INNER, HIDDEN) for _ in range(16)]
        # The first two run into the card's power limit, and would be slower for whoever follows them closely.
        makers: dict[str, Callable[[], Model]] = {
            "layers": lambda: cls(_layers(weights, 2048), 9, 0.1),
            "prefill": lambda: cls(_products(weights, 4096), 7, 0.1),
            "decode": lambda: cls(_products(weights, 32), 110, 0),
        }
        return {name: makers[name]() for name in names}

    def start(self, stretch: int = 1) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        """Queues a run of `stretch` times the usual length, and returns its start and its end."""
        start = event()
        for _ in range(self._replays * stretch):
            self._graph.replay()
        return start, event()

    def run(self, transfer: Work | None, stretch: int = 1) -> tuple[float, float]:
        """The model's seconds while `transfer` is repeated without a pause on another stream, and one transfer's."""
        torch.cuda.synchronize()
        time.sleep(self._rest_seconds)
        ends = []

        def queue_one() -> None:
            with torch.cuda.stream(self.side):
                transfer()
                ends.append(event())

        if transfer:
            for _ in range(3):
                queue_one()
            ends[0].synchronize()
        start, end = self.start(stretch)
        while transfer and not end.query():
            queue_one()
            ends[-3].synchronize()
        torch.cuda.synchronize()
        inside = [mark for mark in ends if start.elapsed_time(mark) > 0 and mark.elapsed_time(end) > 0]
        each = inside[0].elapsed_time(inside[-1]) / (len(inside) - 1) if len(inside) > 1 else float("nan")
        return start.elapsed_time(end) / 1e3, each / 1e3

    def beside_each(
        self, link: Work, rivals: dict[str, Work], size: int, rounds: int
    ) -> tuple[float, dict[str, Beside]]:
        """The link's rate, and each rival's medians. The link is timed just before and after each run."""
        links, results = [], {name: [] for name in rivals}
        # A run must hold a few whole transfers. A longer one heats the card more, so it has its own time alone.
        usual = self.run(None)[0]
        stretches = {name: math.ceil(3.5 * stream_seconds(transfer) / usual) for name, transfer in rivals.items()}
        for _ in range(rounds):
            alone = {stretch: self.run(None, stretch)[0] for stretch in set(stretches.values())}
            links.append(Link.BYTES / stream_seconds(link))
            for name, transfer in rivals.items():
                seconds, each = self.run(transfer, stretches[name])
                links.append(Link.BYTES / stream_seconds(link))
                results[name].append(
                    Beside(size / each / statistics.mean(links[-2:]), seconds / alone[stretches[name]])
                )
        medians = {name: Beside(*map(statistics.median, zip(*runs, strict=True))) for name, runs in results.items()}
        return statistics.median(links), medians
