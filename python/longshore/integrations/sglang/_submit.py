"""Hooks on SGLang's transfer engine, whose streams, events and loop over the layers stay its own."""

import logging
from collections.abc import Callable
from typing import Any

from longshore.integrations.sglang import _sglang
from longshore.integrations.sglang._carrier import Carrier
from longshore.integrations.sglang._indices import identity
from longshore.integrations.sglang._lane import Joint, Lane
from longshore.integrations.sglang._legs import Leg, Submission
from longshore.kv import Transfer

_log = logging.getLogger(__package__)

_announced: set[type] = {_sglang.PoolWithNoRows}

Request = tuple[Any, Lane, dict[Any, int]]
"""One of SGLang's transfers, a lane for it, and the model's layer that first needs each of the lane's, by name."""


def submit_save(original: Callable[..., Any], self: Any, transfers: Any, *args: Any, **kwargs: Any) -> Any:
    submission = Submission()
    _keep_step(transfers, submission, is_save=True)
    completion = original(self, _with_legs(transfers, submission, 0), *args, **kwargs)
    return _checked(completion, submission.started)


def submit_load(
    original: Callable[..., Any], self: Any, transfers: Any, *, transfer_layer_id_max: int, **kwargs: Any
) -> Any:
    submission = Submission(transfer_layer_id_max)
    _keep_step(transfers, submission, is_save=False)
    transfers = _with_legs(transfers, submission, transfer_layer_id_max)
    try:
        completion = original(self, transfers, transfer_layer_id_max=transfer_layer_id_max, **kwargs)
    except Exception:
        # SGLang has waited for its streams, and may now take the slots back.
        for load in submission.started:
            load.synchronize()
        raise
    # SGLang also asks the last of the layers' events whether a load is done.
    layer_events = getattr(kwargs.get("on_layer_done"), "__self__", None)
    if hasattr(layer_events, "finish_event"):
        _checked(layer_events, submission.started)
    return _checked(completion, submission.started)


def _keep_step(transfers: list[Any], submission: Submission, is_save: bool) -> None:
    """With the other ranks, if any of these pools is shared."""
    lockstep = None
    pages: dict[str, list[Any]] = {}
    for transfer in transfers:
        carrier = _carrier_of(transfer.host_pool)
        if carrier and carrier.share and len(transfer.host_indices):
            lockstep, indices = carrier.share.lockstep, transfer.host_indices[:: transfer.host_pool.page_size]
            pages.setdefault(carrier.share.name, []).append(indices.cpu().numpy())
    if lockstep:
        lockstep.admit(is_save, pages, submission.started)


def _with_legs(transfers: list[Any], submission: Submission, model_layers: int) -> list[Any]:
    """The same work, with legs for the pools that are ours. A save asks for no layers."""
    requests: list[Request] = []
    before: list[Any] = []
    after: list[Any] = []
    for n, transfer in enumerate(transfers):
        carrier = _carrier_of(transfer.host_pool)
        if carrier is None or len(transfer.host_indices) % carrier.page:
            (after if n else before).append(transfer)  # SGLang asks the first for more layers than the others.
        else:
            asked = _asked(transfer, carrier, model_layers, n == 0) if model_layers else {}
            requests += [(transfer, lane, asked) for lane in carrier.lanes]
    for transfer, lane, asked in _joined(requests) if len(requests) > 1 else requests:
        numbers = lane.numbers
        needs = {numbers[name]: layer for name, layer in asked.items() if name in numbers}
        leg = Leg(submission, transfer.host_pool, lane, needs)
        before.append(transfer._replace(host_pool=leg, layer_mapper=leg.waits().get))
    return before + after


def _asked(transfer: Any, carrier: Carrier, model_layers: int, is_first: bool) -> dict[Any, int]:
    """The pool's layers that SGLang's loop would ask for, each with the model's layer at which it first would."""
    if transfer.layer_mapper is None:
        layers = range(model_layers if is_first else min(model_layers, transfer.host_pool.layer_num))
        asked = dict(zip(layers, layers, strict=True))
    else:
        layers = range(model_layers)[::-1]
        asked = dict(zip(map(transfer.layer_mapper, layers), layers, strict=True))
    if not transfer.is_draft:
        for layer in carrier.draft_layers:
            asked.pop(layer, None)
    return asked


def _joined(requests: list[Request]) -> list[Request]:
    """Where all the lanes of a joint have come with the same indices, one request stands for theirs."""
    joined: list[Request] = []
    alike: dict[tuple[Joint, Any, bool, Any], list[Request]] = {}
    for request in requests:
        transfer, lane, _ = request
        if lane.joint is None:
            joined.append(request)
        else:
            key = lane.joint, identity(transfer), transfer.is_draft, transfer.device_translate
            alike.setdefault(key, []).append(request)
    for (joint, *_), own in alike.items():
        if len(own) == len(joint.members) and {lane for _, lane, _ in own} == joint.members:
            asked = {(lane, name): layer for _, lane, names in own for name, layer in names.items()}
            joined.append((own[0][0], joint.lane, asked))
        else:
            joined += own
    return joined


def _carrier_of(pool: Any) -> Carrier | None:
    carrier: Carrier | None = getattr(pool, "longshore_carrier", None)
    if carrier is None and type(pool) not in _announced and not hasattr(pool, "longshore_carrier"):
        _announced.add(type(pool))
        _log.warning("Longshore leaves %s to SGLang: it is of no kind that Longshore knows", type(pool).__name__)
    return carrier


class _CheckedEvent(_sglang.Event):  # type: ignore[misc]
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
