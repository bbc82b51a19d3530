"""All that is assumed of transformers' caches: their kinds, which tokens a layer has, and how one is filled."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils
from transformers.utils.versions import require_version

require_version("transformers>=5.27", "Longshore's PrefixCache knows no earlier release's caches.")

NO_WINDOW = 1 << 62

_CACHES = (cache_utils.DynamicCache, cache_utils.StaticCache)
_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
    cache_utils.DummyLayer,
)


@dataclass(frozen=True)
class Rows:
    """A layer's keys and values, as (token, head, width), from the position `first` on."""

    first: int
    arrays: tuple[Any, ...]


@dataclass(frozen=True)
class Layer:
    """One of a model's layers that keeps keys and values."""

    number: int
    reach: int
    """How many tokens before it the next one can see."""
    empty: tuple[Any, ...]
    """Keys and values of no tokens, as (token, head, width)."""

    def new_rows(self, first: int, end: int) -> Rows:
        return Rows(first, tuple(like.new_empty(end - first, *like.shape[1:]) for like in self.empty))


class Layers:
    """The layers of one model's caches."""

    def __init__(self, sample: Any) -> None:
        check_kinds("model", sample)
        self._count = len(sample.layers)
        self.kept = [
            Layer(number, _reach(layer), tuple(_by_token(array)[:0].clone() for array in (layer.keys, layer.values)))
            for number, layer in enumerate(sample.layers)
            if layer.keys is not None  # Others have no attention, or use an earlier layer's rows.
        ]
        if not self.kept:
            raise ValueError("model: it keeps no keys and values")

    def read(self, cache: Any) -> tuple[int, list[Rows]]:
        """How many tokens `cache` has seen, and views of the rows that it still has."""
        pairs = self._pair(cache)
        lengths = {int(theirs.get_seq_length()) for _, theirs in pairs}
        if len(lengths) > 1:
            raise ValueError(f"cache: its layers have seen different numbers of tokens: {sorted(lengths)}")
        length = lengths.pop()
        _check_room(pairs, length)
        return length, [_rows(ours, theirs, length) for ours, theirs in pairs] if length else []

    def check_fillable(self, cache: Any, tokens: int) -> None:
        pairs = self._pair(cache)
        _check_room(pairs, tokens)
        for _, theirs in pairs:
            if length := int(theirs.get_seq_length()):
                raise ValueError(f"cache: it already has {length} tokens; call its reset() first")
            if getattr(theirs, "record_past", False):
                raise ValueError("cache: it records its past; call activate_past_recording() after the load")

    def fill(self, cache: Any, rows: list[Rows]) -> None:
        """By the call that a model makes, so each layer puts the rows in whatever tensors it has now.

        It empties `rows` as it goes, so that no more than a layer is in memory twice.
        """
        for layer in self.kept:
            own = rows.pop(0)
            # A sliding layer counts the tokens that it is given, and drops those that are out of reach.
            padded = (torch.nn.functional.pad(array.transpose(0, 1), (0, 0, own.first, 0)) for array in own.arrays)
            cache.update(*(array[None].contiguous() for array in padded), layer.number)

    def _pair(self, cache: Any) -> list[tuple[Layer, Any]]:
        check_kinds("cache", cache)
        advice = "make it with config=model.config"
        if len(cache.layers) != self._count:
            raise ValueError(f"cache: it has {len(cache.layers)} layers, and the model {self._count}; {advice}")
        pairs = [(ours, cache.layers[ours.number]) for ours in self.kept]
        for ours, theirs in pairs:
            # A static layer that is shorter than its window takes its length for the window.
            is_short = isinstance(theirs, cache_utils.StaticSlidingWindowLayer) and ours.reach != NO_WINDOW
            if not (_reach(theirs) <= ours.reach if is_short else _reach(theirs) == ours.reach):
                raise ValueError(f"cache: layer {ours.number} has another window than the model's; {advice}")
            if theirs.keys is not None and theirs.keys.numel():
                _check_arrays(ours, theirs)
        return pairs


def check_kinds(name: str, cache: Any) -> None:
    """Subclasses are refused too, since they keep more than keys and values."""
    if type(cache) not in _CACHES:
        raise TypeError(f"{name}: expected a DynamicCache or a StaticCache, found {type(cache).__name__}")
    if cache.offloading:
        raise ValueError(f"{name}: a cache with offloading=True is not supported")
    for number, layer in enumerate(cache.layers):
        if type(layer) not in _LAYERS:
            kind = type(layer).__name__
            raise TypeError(f"{name}: layer {number} is a {kind}; only full and sliding-window attention is supported")


def _check_arrays(ours: Layer, theirs: Any) -> None:
    for like, array in zip(ours.empty, (theirs.keys, theirs.values), strict=True):
        if len(array) != 1:
            raise ValueError(f"cache: it has a batch of {len(array)}, and must have one sequence")
        found, expected = (f"{a.dtype}{list(a.shape[1:])} on {a.device}" for a in (_by_token(array), like))
        if found != expected:
            raise ValueError(f"cache: layer {ours.number} has rows of {found}, and the model {expected}")


def _check_room(pairs: list[tuple[Layer, Any]], tokens: int) -> None:
    for ours, theirs in pairs:
        if isinstance(theirs, cache_utils.StaticLayer) and theirs.max_cache_len < min(tokens, ours.reach + 1):
            raise ValueError(f"cache: its max_cache_len of {theirs.max_cache_len} is too short for {tokens} tokens")


def _reach(layer: Any) -> int:
    return int(layer.get_max_length()) - 1 if getattr(layer, "is_sliding", False) else NO_WINDOW


def _rows(ours: Layer, theirs: Any, length: int) -> Rows:
    count = end = min(length, theirs.keys.shape[2])
    if isinstance(theirs, cache_utils.StaticLayer):
        count = min(count, ours.reach)  # A full window's first row is out of reach, and may be `fill`'s padding.
    return Rows(length - count, tuple(_by_token(array)[end - count : end] for array in (theirs.keys, theirs.values)))


def _by_token(array: Any) -> Any:
    return array[0].transpose(0, 1)
