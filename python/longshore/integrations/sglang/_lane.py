"""Rows that one call to Longshore can move."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch

from longshore import kv
from longshore.integrations.sglang._rows import Pair, SlotMap

Layers = Mapping[Any, list[Pair]]


class Lane:
    """One of Longshore's pools, or two over the same memory where loads have a block quota of their own."""

    def __init__(self, slot_map: SlotMap, layers: Layers, loads: kv.HostPool, saves: kv.HostPool) -> None:
        self.slot_map, self.loads, self.saves = slot_map, loads, saves
        self.numbers = {name: number for number, name in enumerate(layers)}
        """From a layer's name to its number in those pools."""
        self.layer_bytes = [sum(pair.device[:1].nbytes for pair in pairs) for pairs in layers.values()]
        """Of one slot."""
        self.device = next(iter(layers.values()))[0].device.device
        self.layers: Layers = {}
        """Its rows, if they lie in memory that another lane could use as well."""
        self.joint: Joint | None = None
        self.saved_numbers: range | None = None
        """The layers that this rank saves, if others save the rest."""
        self.pages: Any = None
        """Its memory as a storage back end sees it, if it is a lossy pool's."""
        self._stream = _load_stream(self.device)

    @staticmethod
    def over(slot_map: SlotMap, layers: Layers, load_quota: int | None) -> "Lane":
        sides = cache_layers(layers), [tuple(pair.host for pair in pairs) for pairs in layers.values()]
        loads = kv.HostPool.over(*sides, block_quota=load_quota)
        lane = Lane(slot_map, layers, loads, loads if load_quota is None else kv.HostPool.over(*sides))
        lane.layers = layers
        return lane

    def follow_current_stream(self) -> None:
        """Later loads run after its work so far, but beside it, so that it can wait for one layer at a time."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def save(self, host_slots: Any, device_slots: Any) -> kv.Transfer:
        return self.saves.save(device_slots, host_slots, self.saved_numbers)

    def load(self, host_slots: Any, device_slots: Any, numbers: Iterable[int]) -> kv.Transfer:
        return self.loads.load(device_slots, host_slots, numbers, self._stream)

    def close(self) -> None:
        if self.joint:
            self.joint.close()
        self.layers = {}
        if self.pages:
            self.pages.kv_buffer = None
        self.loads.close()
        self.saves.close()


class Joint:
    """Lanes whose pools share their indices, as one more lane. Its layers are named by a lane and a layer of that."""

    def __init__(self, order: list[tuple[Lane, Any]], load_quota: int | None) -> None:
        self.members = {lane for lane, _ in order}
        layers = {(lane, layer): lane.layers[layer] for lane, layer in order}
        self.lane = Lane.over(order[0][0].slot_map, layers, load_quota)
        for member in self.members:
            member.joint = self

    def close(self) -> None:
        for member in self.members:
            member.joint = None
        self.lane.close()


def cache_layers(layers: Layers) -> list[tuple[Any, ...]]:
    """With equally many slots, since a draft's buffers or an indexer's may have some to spare."""
    slots = min(len(pair.device) for pairs in layers.values() for pair in pairs)
    return [tuple(pair.device[:slots] for pair in pairs) for pairs in layers.values()]


@cache
def _load_stream(device: Any) -> Any:
    """One for all lanes: a load that found another stream's on the copy engine would take the slower kernel."""
    return torch.cuda.Stream(device) if device.type == "cuda" else None
