"""Hooks that add what Longshore has carried to SGLang's Prometheus metrics."""

from collections.abc import Callable
from typing import Any

from longshore.integrations.sglang import _sglang
from longshore.integrations.sglang._tally import open_tallies

_COUNTERS = {
    "longshore:transfer_bytes_total": "Bytes of the rows that Longshore has saved to this rank's host pools or loaded.",
    "longshore:link_bytes_total": "Bytes that crossed the link for those rows, which packing or a codec makes fewer.",
}


def create_metrics(original: Callable[..., None], collector: Any, *args: Any, **kwargs: Any) -> None:
    original(collector, *args, **kwargs)
    make, labels = _sglang.counter_class(collector), [*collector.labels, "direction"]
    counters = [make(name=name, documentation=text, labelnames=labels) for name, text in _COUNTERS.items()]
    collector.longshore_series = {
        direction: [counter.labels(**collector.labels, direction=direction) for counter in counters]
        for direction in ("save", "load")
    }


def count_bytes(original: Callable[..., None], collector: Any, *args: Any, **kwargs: Any) -> None:
    """SGLang counts a submission's bytes once it has ended, and so ours have too."""
    original(collector, *args, **kwargs)
    # A deployment's own collector need not have run the `__init__` that we hook.
    if series := getattr(collector, "longshore_series", None):
        for tally in open_tallies():
            for direction, *amounts in tally.news():
                for counter, amount in zip(series[direction], amounts, strict=True):
                    if amount:
                        counter.inc(amount)
