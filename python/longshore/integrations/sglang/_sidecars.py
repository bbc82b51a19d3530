"""The hook on a model's finished set of pools. A *sidecar* is one that uses another's indices, as an indexer does."""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from longshore.integrations.sglang import _sglang
from longshore.integrations.sglang._lane import Joint, Lane
from longshore.integrations.sglang._rows import SlotMap
from longshore.integrations.sglang._tally import Tally

_log = logging.getLogger(__package__)


def attach_pools(original: Callable[..., None], cache: Any, kvcache: Any, params: Any, result: Any) -> None:
    original(cache, kvcache, params, result)
    entries = result.host_pool_group.entry_map
    sources = {spec.pool_name: spec.indices_from_pool for spec in result.sidecars}
    families = defaultdict(list)
    for name, entry in entries.items():
        if getattr(entry.host_pool, "longshore_carrier", None):
            families[sources.get(name, name)].append(entry)
    for source, family in families.items():
        carriers = [entry.host_pool.longshore_carrier for entry in family]
        label = " + ".join(carrier.label for carrier in carriers) + (" pools" if len(carriers) > 1 else " pool")
        tally = Tally(label, entries[source].host_pool if source in entries else None)
        for carrier in carriers:
            carrier.tally = tally
        _join(family, result.cache_controller.transfer_layer_id_max)


def _join(family: list[Any], model_layers: int) -> None:
    """Lanes with the same slots become one, whose layers are in the order in which the model needs them."""
    alike: dict[SlotMap, dict[Lane, Any]] = defaultdict(dict)
    for entry in family:
        carrier = entry.host_pool.longshore_carrier
        for lane in carrier.lanes:
            if lane.layers and carrier.locate_on_host is None:
                alike[lane.slot_map][lane] = entry
    for lanes in alike.values():
        if len(lanes) > 1:
            needed = {(lane, layer): model_layers for lane in lanes for layer in lane.layers}
            for lane, entry in lanes.items():
                for model_layer in reversed(range(model_layers)):
                    if (name := (lane, entry.layer_mapper(model_layer))) in needed:
                        needed[name] = model_layer
            Joint(sorted(needed, key=needed.__getitem__), _sglang.load_block_quota())
            labels = (entry.host_pool.longshore_carrier.label for entry in lanes.values())
            _log.info("Longshore carries these pools in one transfer: %s", ", ".join(labels))
