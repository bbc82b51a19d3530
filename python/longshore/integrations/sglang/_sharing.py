"""One host copy for all tensor-parallel ranks: which pools have it, whose memory it takes, and where it is refused."""

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from longshore.integrations import _shared_memory
from longshore.integrations.sglang import _sglang
from longshore.integrations.sglang._lockstep import Lockstep
from longshore.integrations.sglang._ranks import Ranks
from longshore.integrations.sglang._settings import SHARED, switch

_log = logging.getLogger(__package__)


class Share(NamedTuple):
    """One pool's part in it."""

    name: str
    lockstep: Lockstep
    growth: int
    """How many ranks' memory it takes."""


@dataclass
class _Assembly:
    """The building of one model's pools."""

    lockstep: Lockstep
    growth: int
    pools: list[Any] = field(default_factory=list)


_under_way: ContextVar[_Assembly | None] = ContextVar("longshore_assembly", default=None)


def check(argument: Callable[[str, str], Any]) -> None:
    """Raises unless ranks may share. `argument` gives one of the server's, by its namespace and name."""
    if misfits := list(_sglang.sharing_misfits()):
        _refuse("this SGLang", "; ".join(misfits))
    for (namespace, name), harmless in _sglang.UNSHARED_MODES.items():
        if argument(namespace, name) not in (None, harmless):
            _refuse(f"--{name.replace('_', '-')}", "the ranks may then hold different data")
    if argument("disagg", "disaggregation_decode_retraction_backup") == "host_pool":
        _refuse("--disaggregation-decode-retraction-backup host_pool", "choose cpu_tensor")
    if chosen := _sglang.memory_choice():
        _refuse(chosen, "a shared pool allocates its own memory")
    if _shared_memory.is_the_drivers():
        _refuse(f"{_shared_memory.POOL_MEMORY}=driver", "processes cannot share the driver's memory")


def assemble_pools(original: Callable[..., None], cache: Any, params: Any, *args: Any, **kwargs: Any) -> None:
    assembly = _begin(params.tp_cache_group) if switch(SHARED) and not _sglang.unhooked() else None
    token = _under_way.set(assembly)
    try:
        original(cache, params, *args, **kwargs)
    finally:
        _under_way.reset(token)
    if assembly:
        _finish(assembly)


def _begin(group: Any) -> _Assembly | None:
    check(_sglang.server_argument)
    ranks = None if group is None else Ranks(group, _sglang.server_argument("device", "watchdog_timeout"))
    if ranks is None or ranks.fewest == 1:
        _log.warning("Longshore shares no pool, though %s is set: a rank has no other on its machine", SHARED)
        return None
    # SGLang gives each rank its share of the machine's memory. Under ROCm's limit, that is all that one can pin.
    is_limited = any(ranks.gather(_shared_memory.rocm_limit() is not None))
    if is_limited:
        _log.warning(
            "Longshore's shared pools do not grow on ROCm, whose driver counts them in full for each rank. "
            "They take 1/%d of the memory instead.",
            len(ranks.here),
        )
    # All machines' trees must stay alike, and so must their pools' sizes.
    return _Assembly(Lockstep(ranks), 1 if is_limited else ranks.fewest)


def _finish(assembly: _Assembly) -> None:
    ranks = assembly.lockstep.ranks
    sizes = [(type(pool).__name__, pool.size) for pool in assembly.pools]
    if any(theirs != sizes for theirs in ranks.gather(sizes)):
        raise RuntimeError(f"the ranks have built different host pools, and cannot share them. This one has {sizes}")
    if not sizes:
        _refuse("this model", "it has no MLA cache that Longshore carries, and its ranks hold different heads")
    _log.info(
        "Longshore keeps one host copy for ranks %s, in the memory of %d",
        ", ".join(map(str, ranks.here)),
        assembly.growth,
    )


def claim(pool: Any, arguments: Mapping[str, Any]) -> Share | None:
    """None if a pool stays this rank's own. The `arguments` are those of its `__init__`."""
    assembly, kind = _under_way.get(), _sglang.KINDS[type(pool)].name
    # An indexer has its cache's size, and follows it in this too.
    if assembly is None or not (kind in ("mla", "v4_paged", "v4_state") or (kind == "dsa" and assembly.pools)):
        return None
    if kind == "mla" and (arguments["dcp_size"] > 1 or arguments["layer_shard_enabled"]):
        _refuse("a cache that is sharded by token or by layer", "the ranks hold different data")
    assembly.pools.append(pool)
    return Share(f"{assembly.lockstep.ranks.name}-{len(assembly.pools)}", assembly.lockstep, assembly.growth)


def count_v4_pages(original: Callable[..., tuple[int, ...]], *args: Any, **kwargs: Any) -> tuple[int, ...]:
    """DeepSeek-V4's pools are sized together, before any is built."""
    assembly, counts = _under_way.get(), original(*args, **kwargs)
    return tuple(pages * assembly.growth for pages in counts) if assembly else counts


def _refuse(what: str, why: str) -> NoReturn:
    raise ValueError(f"{SHARED} cannot be used with {what}: {why}")
