"""Hooks on SGLang's controller and transfer engine, whose streams, events and loop over the layers stay its own."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.utils import get_device_module

from longshore.integrations.sglang._carrier import Carrier
from longshore.kv import Transfer

_log = logging.getLogger(__package__)

_announced: set[type] = set()


def move_indices(original: Callable[..., Any], self: Any, host_indices: Any, device_indices: Any) -> Any:
    """The copy engine needs a transfer's host indices on the host, where they are until this call."""
    is_ours = getattr(self.mem_pool_host, "longshore_carrier", None)
    return (host_indices, device_indices) if is_ours else original(self, host_indices, device_indices)


def move_pool_indices(
    original: Callable[..., Any], self: Any, host_pool: Any, host_indices: Any, device_indices: Any, **kwargs: Any
) -> Any:
    """The same for one pool of several."""
    is_ours = getattr(host_pool, "longshore_carrier", None)
    return (
        (host_indices, device_indices) if is_ours else original(self, host_pool, host_indices, device_indices, **kwargs)
    )


def submit_device_to_host(original: Callable[..., Any], self: Any, transfers: Any, *args: Any, **kwargs: Any) -> Any:
    started: list[Transfer] = []
    transfers = [
        transfer._replace(host_pool=_Standin(transfer.host_pool, carrier, started))
        if (carrier := _carrier_of(transfer.host_pool))
        else transfer
        for transfer in transfers
    ]
    return _checked(original(self, transfers, *args, **kwargs), started)


def submit_host_to_device(
    original: Callable[..., Any], self: Any, transfers: Any, *, transfer_layer_id_max: int, **kwargs: Any
) -> Any:
    started: list[Transfer] = []
    transfers = list(transfers)
    for n, transfer in enumerate(transfers):
        if carrier := _carrier_of(transfer.host_pool):
            asked: Any = range(transfer_layer_id_max)
            if transfer.layer_mapper is not None:
                asked = map(transfer.layer_mapper, asked)
            elif n > 0:
                asked = asked[: transfer.host_pool.layer_num]
            places = carrier.places(asked, transfer.is_draft)
            transfers[n] = transfer._replace(host_pool=_Standin(transfer.host_pool, carrier, started, places))
    try:
        completion = original(self, transfers, transfer_layer_id_max=transfer_layer_id_max, **kwargs)
    except Exception:
        # SGLang has waited for its streams, and may now take the slots back.
        for load in started:
            load.synchronize()
        raise
    # SGLang also asks the last of the layers' events whether a load is done.
    layer_events = getattr(kwargs.get("on_layer_done"), "__self__", None)
    if hasattr(layer_events, "finish_event"):
        _checked(layer_events, started)
    return _checked(completion, started)


def _carrier_of(pool: Any) -> Carrier | None:
    try:
        carrier: Carrier | None = pool.longshore_carrier
        return carrier
    except AttributeError:
        if type(pool) not in _announced:
            _announced.add(type(pool))
            _log.warning("Longshore leaves %s to SGLang: it is not an MHA or MLA pool", type(pool).__name__)
        return None


class _Standin:
    """A host pool for one submission. Asked for its first layer, it starts them all; then it only waits for each."""

    def __init__(
        self, pool: Any, carrier: Carrier, started: list[Transfer], places: dict[int, int] | None = None
    ) -> None:
        self._pool, self._carrier, self._started, self._places = pool, carrier, started, places or {}
        self._load: Transfer | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def backup_from_device_all_layer_physical(
        self, device_pool: Any, host_indices: Any, device_indices: Any, io_backend: str
    ) -> None:
        self._started.append(self._carrier.save(host_indices, device_indices))

    def load_to_device_per_layer_physical(
        self,
        device_pool: Any,
        host_indices: Any,
        device_indices: Any,
        layer_id: int,
        io_backend: str,
        *,
        is_draft: bool,
    ) -> None:
        if (layer := self._places.get(layer_id)) is None:
            return
        if self._load is None:
            self._load = self._carrier.load(host_indices, device_indices, self._places.values())
            self._started.append(self._load)
        self._load.wait_layer(layer)


class _CheckedEvent(get_device_module().Event):  # type: ignore[misc]
    """The event by which SGLang learns that a submission is done. It raises if the GPU met a bad index."""

    transfers: list[Transfer]

    def query(self) -> bool:
        return bool(super().query()) and all(transfer.done() for transfer in self.transfers)

    def synchronize(self) -> None:
        super().synchronize()
        for transfer in self.transfers:
            transfer.synchronize()


def _checked(completion: Any, started: list[Transfer]) -> Any:
    if started or isinstance(completion.finish_event, _CheckedEvent):
        # It must stay the event that SGLang has recorded, and may be one that it uses again.
        completion.finish_event.__class__ = _CheckedEvent
        completion.finish_event.transfers = started
    return completion
