"""What any of SGLang's host pools is to us: rows on two sides, and the slots that its indices name."""

from collections.abc import Callable
from typing import Any, NamedTuple


class SlotMap(NamedTuple):
    """Of every `step` indices, the one at `offset` names a slot. That slot is the index divided by `step`.

    So a slot is a token, a page of `step` tokens, or this rank's token where `step` ranks take tokens in turn.
    """

    step: int = 1
    offset: int = 0

    def slots(self, indices: Any) -> Any:
        return indices if self.step == 1 else indices[self.offset :: self.step] // self.step


class Pair(NamedTuple):
    """The same rows on both sides, as `kv.HostPool.over` takes them."""

    device: Any
    host: Any


class Rows(NamedTuple):
    """Those of a pool's buffers that have the same slots."""

    slot_map: SlotMap
    layers: dict[int, list[Pair]]
    """By the number under which SGLang asks the pool for a layer."""


class Description(NamedTuple):
    label: str
    rows: list[Rows]
    page: int = 1
    """Where a row is a whole page, the tokens of a page. Indices must come in such runs."""
    copies_tokens: bool = False
    """Whether SGLang's own code may know how to move part of such a page."""
    draft_layers: frozenset[int] = frozenset()
    """Those that only a draft's load reaches."""
    locate_on_host: Callable[[Any], Any] | None = None
    """Where the host's pages move: from the indices that name them to where they lie now."""
