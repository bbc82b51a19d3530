"""A packed, coded, page-major or shared pool's bytes are not SGLang's, so it serves only where no one reads them.

The exception is a lossy pool under a storage back end, which `_storage` sees to.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import torch

from longshore import kv
from longshore.integrations._codecs import LOSSY
from longshore.integrations.sglang import _codec, _growth, _sglang, _sharing, _storage
from longshore.integrations.sglang._lane import Lane, cache_layers
from longshore.integrations.sglang._pages import Pages
from longshore.integrations.sglang._rows import Pair, Rows
from longshore.integrations.sglang._settings import CODEC, LAYOUT, PACKED, SHARED, choice, codec, switch

_log = logging.getLogger(__package__)

# With pages of one slot, `page_major` cuts the layers into this many bands, as a load is cut into groups.
_BANDS = 8
# The settings that cannot be used with a storage back end.
_UNSTORED = (SHARED, LAYOUT, PACKED)


class Plan(NamedTuple):
    """How one pool is to keep bytes of our own."""

    is_packed: bool
    is_page_major: bool
    has_own_memory: bool
    """If not, we lay our bytes out in SGLang's buffers, because the operator has chosen their kind of memory."""
    is_pinned: bool
    share: _sharing.Share | None
    coding: _codec.Coding | None = None

    @property
    def code(self) -> str | None:
        """What its bytes are, if they are not rows."""
        return self.coding.codec if self.coding else "packed" if self.is_packed else None

    @property
    def name(self) -> str:
        return (self.code or "page_major") + (", shared" if self.share else "")

    def lane(self, rows: Rows, slots: int, page: int, block_quota: int | None) -> Lane:
        """It has one quota for both directions."""
        layers, pages = cache_layers(rows.layers), None
        if not self.has_own_memory:
            pool = kv.HostPool.over(layers, _page_major(rows, slots, page), block_quota=block_quota)
        else:
            layout: Any = "page_major" if self.is_page_major else "page_first"
            name = self.share.name if self.share else None
            coded: Any = {"codec": self.coding.codec, "fields": self.coding.fields} if self.coding else {}
            if self.coding and self.coding.codec in LOSSY and not self.share:
                pages = Pages(self.coding, slots, self.is_pinned)
                coded["pages"] = pages.kv_buffer
            pool = kv.HostPool(layers, slots, page, layout, block_quota, self.is_packed, name, **coded)
        if self.is_pinned and pages:
            _sglang.adopt(pages.kv_buffer)
        elif self.is_pinned and self.code:
            _log.warning(
                "Longshore does not mlock this %s pool, as SGLang does its own. It is pinned all the same.", self.code
            )
        elif self.is_pinned and self.has_own_memory:
            # The storage of the first view reaches to the end of the pool's memory.
            first = min((view for layer in pool.host_layers for view in layer), key=torch.Tensor.data_ptr)
            _sglang.adopt(torch.empty(0, dtype=torch.uint8, device="cpu").set_(first.untyped_storage()))
        lane = Lane(rows.slot_map, rows.layers, pool, pool)
        lane.pages = pages
        if self.share:
            lane.saved_numbers = self.share.lockstep.ranks.share_of(len(layers))
        return lane


def _page_major(rows: Rows, slots: int, page: int) -> list[tuple[Any, ...]]:
    """Views that use each of SGLang's buffers as (band, page, layer in band, K or V, token in page, row)."""
    layers, bands = list(rows.layers.values()), _BANDS if page == 1 else 1
    members: dict[Any, dict[int, list[Pair]]] = defaultdict(lambda: defaultdict(list))
    for n, pairs in enumerate(layers):
        for pair in pairs:
            members[pair.host.untyped_storage().data_ptr()][-(-(n + 1) * bands // len(layers))].append(pair)
    views = {}
    for of_buffer in members.values():
        start = 0
        for pairs in of_buffer.values():
            widths = [page * pair.device[0].numel() for pair in pairs]
            band = pairs[0].host.as_strided((slots // page, sum(widths)), (sum(widths), 1), start)
            start += band.numel()
            for pair, pages in zip(pairs, band.split(widths, 1), strict=True):
                views[id(pair)] = pages.unflatten(1, (page, *pair.device.shape[1:]))
    return [tuple(views[id(pair)] for pair in pairs) for pairs in layers]


def plan(cls: type, arguments: Mapping[str, Any], share: _sharing.Share | None) -> Plan | None:
    """None if a pool keeps SGLang's bytes. It raises if ours are asked for and would be wrong."""
    if not _setting():
        return None
    _refuse_readers(_sglang.server_argument)
    if coding := _coding(cls, arguments):
        return Plan(False, True, True, arguments["pin_memory"], share, coding)
    if _sglang.KINDS[cls].name not in ("mha", "mla"):
        return Plan(False, True, True, arguments["pin_memory"], share) if share else None
    dtype = arguments["buffer_info"].dtype
    is_packed = switch(PACKED) and dtype == torch.bfloat16
    if is_packed:
        _refuse_chosen_memory(PACKED, "packed")
    elif switch(PACKED):
        _log.warning("Longshore leaves a pool of %s plain, though %s is set: only bfloat16 packs", dtype, PACKED)
    # Ranks share out a save by layers, which only this layout keeps in long runs.
    is_page_major = _is_page_major() or share is not None
    if not (is_packed or is_page_major):
        return None
    return Plan(is_packed, is_page_major, not _sglang.memory_choice(), arguments["pin_memory"], share)


def _coding(cls: type, arguments: Mapping[str, Any]) -> _codec.Coding | None:
    if (name := codec()) is None:
        return None
    _check_codec(name)
    found = _codec.coding(name, _sglang.KINDS[cls].name, arguments, _growth.leading_caches())
    label = arguments.get("pool_label") or arguments.get("pool_name")
    pool = f"{cls.__name__} ({label})" if label else cls.__name__
    if isinstance(found, str):
        _log.warning("Longshore leaves %s plain, though %s is set: %s", pool, CODEC, found)
        return None
    if name in LOSSY:
        _log.warning("Longshore keeps %s in %s, WHICH LOSES PRECISION: a host hit changes the outputs", pool, name)
    return found


def _check_codec(name: str) -> None:
    _codec.check(name)
    if switch(PACKED):
        raise ValueError(f"{CODEC} cannot be used with {PACKED}: a pool is kept in one way or the other")
    _refuse_chosen_memory(CODEC, "coded")


def check_arguments(original: Callable[..., Any], server_args: Any) -> Any:
    """Refuses in the launcher what a pool would refuse only after the model has loaded."""
    given = _sglang.launch_arguments(server_args)
    has_host_pools = (
        given.enable_hierarchical_cache
        or given.disaggregation_decode_enable_offload_kvcache
        or given.disaggregation_decode_retraction_backup == "host_pool"
        or given.disaggregation_decode_host_receive_threshold < 1
    )
    if has_host_pools and _setting():
        _refuse_readers(lambda _, name: getattr(given, name))
        if name := codec():
            _check_codec(name)
        if switch(PACKED) and given.kv_cache_dtype in ("auto", "bf16", "bfloat16"):
            _refuse_chosen_memory(PACKED, "packed")
        if switch(SHARED):
            _sharing.check(lambda _, name: getattr(given, name))
    return original(server_args)


def attach_storage(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A running server can be given a storage back end."""
    if setting := _setting(_UNSTORED):
        _refuse("a storage back end", setting)
    return _storage.attach(original, *args, **kwargs) if codec() else original(*args, **kwargs)


def forbid_reading(pool: Any) -> None:
    for name in _sglang.READERS:
        setattr(pool, name, lambda *args, _name=name, **kwargs: _refuse(_name))


def _setting(among: tuple[str, ...] = (CODEC, *_UNSTORED)) -> str | None:
    """The variable that asks for bytes of our own, if one does."""
    asked = {CODEC: bool(codec()), SHARED: switch(SHARED), LAYOUT: _is_page_major(), PACKED: switch(PACKED)}
    return next(filter(asked.get, among), None)


def _is_page_major() -> bool:
    return choice(LAYOUT, "sglang", "page_major") == "page_major"


def _refuse_readers(argument: Callable[[str, str], Any]) -> None:
    if backend := argument("memory", "hicache_storage_backend"):
        if setting := _setting(_UNSTORED):
            _refuse(f"the storage back end {backend!r}", setting)
        _check_codec(str(codec()))
        _storage.check(backend, argument)
    if argument("disagg", "disaggregation_decode_host_receive_threshold") not in (None, 1):
        _refuse("--disaggregation-decode-host-receive-threshold")


def _refuse(reader: str, setting: str | None = None) -> NoReturn:
    setting, need = setting or _setting(), "the host pool's bytes in SGLang's layout"
    if setting == PACKED:
        need += "; a packed page does not even stand alone, since what does not fit it is kept elsewhere"
    raise ValueError(f"{setting} cannot be used with {reader}, which needs {need}")


def _refuse_chosen_memory(setting: str, pool: str) -> None:
    if chosen := _sglang.memory_choice():
        raise ValueError(f"{setting} cannot be used with {chosen}: a {pool} pool allocates its own memory")
