"""Hooks that give a shared or coded KV pool as many tokens as fit in the memory that SGLang's own pools would take."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch

from longshore.integrations.sglang import _followers, _sglang, _sharing
from longshore.integrations.sglang._build import Build, under_way
from longshore.integrations.sglang._settings import SHARED, codec, switch

_log = logging.getLogger(__package__)

# No codec gains more. It bounds a pool that costs nothing, as on a pipeline stage with none of its layers.
_MOST_GAIN = 4


@dataclass
class _Leader:
    """A pool that is being built with a size of its own, which others may follow."""

    caches: tuple[Any, ...]
    followers: _followers.Followers
    groups: list[Any]
    """Of the ranks whose trees must stay alike."""
    agreed_pages: int | None = None


_params: ContextVar[Any] = ContextVar("longshore_params", default=None)
_leader: ContextVar[_Leader | None] = ContextVar("longshore_leader", default=None)


def leading_caches() -> tuple[Any, ...]:
    """The model's cache and its drafts' on the device, if the pool that is being built can grow."""
    return leader.caches if (leader := _leader.get()) else ()


def assemble_pools(original: Callable[..., None], cache: Any, params: Any, *args: Any, **kwargs: Any) -> None:
    token = _params.set(params if (switch(SHARED) or codec()) and not _sglang.unhooked() else None)
    try:
        _sharing.assemble_pools(original, cache, params, *args, **kwargs)
    finally:
        _params.reset(token)


def build_kv_pool(original: Callable[..., Any], **kwargs: Any) -> Any:
    if (params := _params.get()) is None:
        return original(**kwargs)
    caches = (kwargs["kv_pool"], *kwargs.get("mtp_draft_device_pools", ()))
    foresee = _followers.of_window_pool if kwargs.get("pool_label") == "swa" else _followers.of_full_pool
    groups = (params.pp_cache_group, params.attn_cp_cache_group, params.tp_cache_group)
    token = _leader.set(_Leader(caches, foresee(params), [group for group in groups if group is not None]))
    try:
        return original(**kwargs)
    finally:
        _leader.reset(token)


def size_pool(original: Callable[..., None], pool: Any) -> None:
    """SGLang has just worked out the pool's size, and has used it for nothing yet."""
    if (leader := _leader.get()) and (build := under_way.get()):
        _grow(pool, leader, build)
    original(pool)


def _grow(pool: Any, leader: _Leader, build: Build) -> None:
    plain_pages, page, payers = int(pool.page_num), int(pool.page_size), build.payers
    page_bytes = page * int(pool.size_per_token)
    # A follower may hold the tokens of all the ranks that share out this pool's.
    dsa_bytes, other_bytes = (size * page * int(pool.dcp_size) for size in leader.followers)
    budget = payers * plain_pages * (page_bytes + dsa_bytes + other_bytes)

    def room(pages: int) -> int:
        """What the followers leave. Each payer has those that are not shared."""
        return ceil(budget - pages * (dsa_bytes + payers * other_bytes))

    def is_too_many(pages: int) -> bool:
        if build.coding:
            return build.coding.slots_in(max(room(pages), 0)) < pages * page
        return room(pages) < pages * page_bytes

    # A pool that is built again must not repeat a collective.
    if leader.agreed_pages is None:
        most = bisect_left(range(1, _MOST_GAIN * payers * plain_pages + 1), True, key=is_too_many)
        leader.agreed_pages = _fewest(max(most, 1), leader.groups)
    pool.page_num, pool.size = leader.agreed_pages, leader.agreed_pages * page
    if build.coding:
        build.coded_bytes = room(pool.page_num)
    if build.coding or pool.page_num != plain_pages:
        _log.info(
            "Longshore gives the %s pool %d tokens, %.2f times SGLang's %d",
            pool.pool_label,
            pool.size,
            pool.page_num / plain_pages,
            plain_pages * page,
        )


def _fewest(pages: int, groups: list[Any]) -> int:
    fewest = torch.tensor(pages, device="cpu")
    for group in groups:
        torch.distributed.all_reduce(fewest, torch.distributed.ReduceOp.MIN, group)
    return int(fewest)
