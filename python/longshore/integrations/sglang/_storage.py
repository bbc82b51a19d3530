"""Hooks that let a storage back end keep a lossy pool's pages: under a name of their own, sealed, and verified."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from longshore.integrations._codecs import LOSSY
from longshore.integrations.sglang import _sglang
from longshore.integrations.sglang._pages import Pages
from longshore.integrations.sglang._settings import CODEC, codec

_log = logging.getLogger(__package__)

# These take any memory, leave a page whole, and have the model's name in their keys.
_BACKENDS = ("file", "fast_file", "mooncake", "nixl", "seaweedfs")

_attaching: ContextVar[Any] = ContextVar("longshore_attaching", default=None)


def check(backend: str, argument: Callable[[str, str], Any]) -> None:
    """Raises unless this back end can keep the pages of the codec that is set."""
    if codec() not in LOSSY:
        cause = f"it moves pages as they lie in the pool, and {codec()} keeps what does not fit a page elsewhere"
    elif backend not in _BACKENDS:
        cause = f"only {', '.join(_BACKENDS)} are known to keep coded pages whole, and apart from plain ones"
    elif misfits := list(_sglang.storage_misfits()):
        cause = "; ".join(misfits)
    elif argument("memory", "hicache_storage_key_scheme") == "unified":
        cause = "--hicache-storage-key-scheme unified cuts a page by layers and heads"
    else:
        return
    raise ValueError(f"{CODEC} cannot be used with the storage back end {backend!r}: {cause}")


def attach(original: Callable[..., Any], controller: Any, storage_backend: str, *args: Any, **kwargs: Any) -> Any:
    check(storage_backend, _sglang.server_argument)
    token = _attaching.set(controller if _coded_pools(controller) else None)
    try:
        result = original(controller, storage_backend, *args, **kwargs)
    finally:
        _attaching.reset(token)
    if pages := _pages_of(controller.storage_host_pool):
        _guard_main_pool(
            controller, _Seals(pages, _sglang.MAIN_POOL, controller.storage_config, controller.storage_backend)
        )
    return result


def create_backend(original: Callable[..., Any], cls: Any, name: str, config: Any, pool: Any, **kwargs: Any) -> Any:
    if (controller := _attaching.get()) is None:
        return original(cls, name, config, pool, **kwargs)
    if config.should_split_heads:
        raise ValueError(f"{CODEC} cannot be used with tp_lcm_size, which cuts a page by heads")
    config.model_name += _suffix(controller, config)
    backend = original(cls, name, config, _pages_of(pool) or pool, **kwargs)
    _guard_other_pools(backend, config)
    _log.info("Longshore seals the pages that go to the %s back end, as those of %s", name, config.model_name)
    return backend


def _pages_of(pool: Any) -> Pages | None:
    return getattr(pool, "longshore_pages", None)


def _coded_pools(controller: Any) -> list[Pages]:
    pools = [entry.host_pool for entry in getattr(controller.mem_pool_host, "entries", ())]
    return list(filter(None, map(_pages_of, pools or [controller.mem_pool_host])))


def _suffix(controller: Any, config: Any) -> str:
    """Pipeline stages look for each other's pages, so it has only what they share. The checksums have the rest."""
    formats = [(pages.format.identity, pages.order) for pages in _coded_pools(controller) if config.pp_size == 1]
    facts = json.dumps([formats, controller.page_size, 0 if config.is_rank_replicated else config.tp_size])
    return f"-longshore-{codec()}-{hashlib.sha256(facts.encode()).hexdigest()[:16]}"


class _Seals:
    """Of one pool. A page's key says whose it is, so a sound page in the wrong place is as bad as a damaged one."""

    def __init__(self, pages: Pages, pool_name: Any, config: Any, backend: Any) -> None:
        rank = config.dcp_rank if config.is_rank_replicated else config.tp_rank
        self._owner = f"{config.model_name} {pool_name} {pages.order} {config.pp_rank} {rank} "
        self._pages, self._pool_name, self._backend = pages, pool_name, backend

    def seal(self, keys: Sequence[str], indices: Any) -> None:
        self._pages.format.seal(self._pages.at(indices), self._owned(keys))

    def verify(self, keys: Sequence[str], indices: Any, were_read: Sequence[bool]) -> list[bool]:
        """Whether each page was read, and is sound."""
        pages, read = self._pages.at(indices), [n for n, was_read in enumerate(were_read) if was_read]
        verdicts = self._pages.format.verify([pages[n] for n in read], self._owned([keys[n] for n in read]))
        if damaged := {n for n, is_sound in zip(read, verdicts, strict=True) if not is_sound}:
            _log.warning(
                "%d stored pages of the %s pool fail their checksums, and are misses", len(damaged), self._pool_name
            )
            for n in damaged:
                _sglang.remove_stored_file(self._backend, keys[n], self._pool_name)
        return [bool(was_read) and n not in damaged for n, was_read in enumerate(were_read)]

    def _owned(self, keys: Sequence[str]) -> list[bytes]:
        return [(self._owner + key).encode() for key in keys]


def _guard_main_pool(controller: Any, seals: _Seals) -> None:
    """The controller has chosen a function for each direction. That of reads gives the number of leading hits."""
    read, write = controller.page_get_func, controller.page_set_func

    def read_and_verify(operation: Any, keys: Sequence[str], indices: Any, *args: Any, **kwargs: Any) -> int:
        verdicts = seals.verify(keys, indices, [True] * read(operation, keys, indices, *args, **kwargs))
        return [*verdicts, False].index(False)

    def seal_and_write(keys: Sequence[str], indices: Any, *args: Any, **kwargs: Any) -> Any:
        seals.seal(keys, indices)
        return write(keys, indices, *args, **kwargs)

    controller.page_get_func, controller.page_set_func = read_and_verify, seal_and_write


def _guard_other_pools(backend: Any, config: Any) -> None:
    """Other pools, such as a sliding window's, reach the back end by name, through its second interface."""
    register_main, register = backend.register_mem_pool_host, backend.register_mem_host_pool_v2
    read, write = backend.batch_get_v2, backend.batch_set_v2
    seals: dict[Any, _Seals] = {}

    def register_pages(pool: Any, name: Any) -> Any:
        if pages := _pages_of(pool):
            seals[name] = _Seals(pages, name, config, backend)
        return register(pages or pool, name)

    def coded(transfers: Sequence[Any]) -> list[Any]:
        return [transfer for transfer in transfers if transfer.name in seals and transfer.keys]

    def read_and_verify(transfers: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        results = read(transfers, *args, **kwargs)
        for own in coded(transfers):
            if any(results.get(own.name, ())):
                results[own.name] = seals[own.name].verify(own.keys, own.host_indices, results[own.name])
        return results

    def seal_and_write(transfers: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        for own in coded(transfers):
            seals[own.name].seal(own.keys, own.host_indices)
        return write(transfers, *args, **kwargs)

    backend.register_mem_pool_host = lambda pool: register_main(_pages_of(pool) or pool)
    backend.register_mem_host_pool_v2 = register_pages
    backend.batch_get_v2, backend.batch_set_v2 = read_and_verify, seal_and_write
