"""Our keys of `kv_connector_extra_config`, and those of vLLM's that we refuse."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple


class Settings(NamedTuple):
    block_quota: int | None
    packed: bool

    @classmethod
    def read(cls, extra_config: Mapping[str, Any], cache_dtype: str) -> "Settings":
        if tiers := extra_config.get("secondary_tiers"):
            names = ", ".join(str(tier.get("type") if isinstance(tier, dict) else tier) for tier in tiers)
            raise ValueError(
                f"secondary_tiers ({names}): LongshoreSpec has no disk or remote tiers; use TieringOffloadingSpec"
            )
        if extra_config.get("canonical_layout"):
            raise ValueError("canonical_layout: it serves secondary_tiers, which LongshoreSpec does not have")

        packed = extra_config.get("packed", False)
        if not isinstance(packed, bool):
            raise TypeError(f"packed: expected true or false, found {packed!r}")
        if packed and cache_dtype != "bfloat16":
            raise ValueError(f"packed: only a bfloat16 cache packs, and this one is {cache_dtype}")

        quota: Any = extra_config.get("block_quota")
        if isinstance(quota, bool) or not isinstance(quota, Integral | None):
            raise TypeError(f"block_quota: expected an integer, found {quota!r}")
        if quota is not None and quota < 1:
            raise ValueError(f"block_quota: expected 1 or more, found {quota}")
        return cls(None if quota is None else int(quota), packed)
