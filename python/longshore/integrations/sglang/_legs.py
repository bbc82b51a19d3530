"""One submission's work for each lane, and the order in which its loads start."""

from typing import Any

from longshore.integrations.sglang import _sglang
from longshore.integrations.sglang._lane import Lane
from longshore.kv import Transfer

# Loads run one after another. Where several lanes have much to load, they take turns by parts of the model's layers.
ROUNDS = 4
# Each turn is a call, so turns pay only if they get this much out of the way of the first layers.
ROUNDS_FROM_BYTES = 16 << 20


class Submission:
    def __init__(self, model_layers: int = 0) -> None:
        self.legs: list[Leg] = []
        self.started: list[Transfer] = []
        self._model_layers = model_layers

    def start_loads(self) -> None:
        """All of them, the smallest first."""
        legs, self.legs = self.legs, []
        layers = span = self._model_layers
        if len(legs) > 1:
            legs.sort(key=Leg.bytes_from)
            first_round = -(-layers // ROUNDS)
            if sum(leg.bytes_from(first_round) for leg in legs[:-1]) >= ROUNDS_FROM_BYTES:
                span = first_round
        legs[0].lane.follow_current_stream()
        for first in range(0, layers, span):
            for leg in legs:
                leg.load(first, first + span)


class Leg:
    """It stands in for a host pool in SGLang's transfer engine, whose calls for single layers then only wait."""

    def __init__(self, submission: Submission, pool: Any, lane: Lane, needs: dict[int, int]) -> None:
        """`needs` has, for each of the lane's layers that is to be loaded, the model's layer that needs it first."""
        self._submission, self._pool, self.lane, self._needs = submission, pool, lane, needs
        self._carrier = pool.longshore_carrier
        self._arrivals: dict[int, Transfer] = {}
        self._slots: tuple[Any, Any] = ((), ())
        if needs:
            submission.legs.append(self)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def waits(self) -> dict[int, int]:
        """For each of the model's layers, the last of the lane's that it needs. Earlier ones arrive before that."""
        return {model_layer: number for number, model_layer in sorted(self._needs.items())}

    def bytes_from(self, first: int = 0) -> int:
        """Those that the model's layers need, from this one on."""
        sizes = self.lane.layer_bytes
        return len(self._slots[0]) * sum(sizes[number] for number, layer in self._needs.items() if layer >= first)

    def load(self, first: int, end: int) -> None:
        """What these of the model's layers need."""
        if numbers := [number for number, layer in self._needs.items() if first <= layer < end]:
            transfer = self.lane.load(*self._slots, numbers)
            self._arrivals.update(dict.fromkeys(numbers, transfer))
            self._note("load", transfer)

    def _note(self, direction: str, transfer: Transfer) -> None:
        self._submission.started.append(transfer)
        self._carrier.tally.counters.add(direction, transfer)

    # SGLang calls the first for every pool of a submission, and only then the others.

    def prepare_transfer_indices(self, host_indices: Any, device_indices: Any, io_backend: str) -> tuple[Any, Any]:
        if locate := self._carrier.locate_on_host:
            host_indices = locate(host_indices)
        self._slots = self.lane.slot_map.slots(host_indices), self.lane.slot_map.slots(device_indices)
        return self._slots

    def backup_from_device_all_layer_physical(
        self, device_pool: Any, host_slots: Any, device_slots: Any, io_backend: str
    ) -> None:
        self._note("save", self.lane.save(host_slots, device_slots))

    def load_to_device_per_layer_physical(
        self, device_pool: Any, host_slots: Any, device_slots: Any, number: int, io_backend: str, *, is_draft: bool
    ) -> None:
        if not self._arrivals:
            self._submission.start_loads()
        self._arrivals[number].wait_layer(number)


# SGLang holds a host's pages still only for what it takes to be one of its pools.
_sglang.HostPool.register(Leg)
