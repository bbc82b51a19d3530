"""Our keys of `kv_connector_extra_config`, and those of vLLM's that we refuse."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from longshore import kv
from longshore.integrations._codecs import LOSSY
from longshore.integrations.vllm._engine.pages import WIDEST_TYPES


class Settings(NamedTuple):
    """Each is an option of the pool."""

    block_quota: int | None
    packed: bool
    codec: Any

    @classmethod
    def read(cls, extra_config: Mapping[str, Any], cache_dtype: str, has_recurrent_state: bool = False) -> "Settings":
        if extra_config.get("canonical_layout"):
            raise ValueError("canonical_layout: LongshoreSpec keeps each rank's pages in a form of its own")

        packed = extra_config.get("packed", False)
        if not isinstance(packed, bool):
            raise TypeError(f"packed: expected true or false, found {packed!r}")
        if packed and cache_dtype != "bfloat16":
            raise ValueError(f"packed: only a bfloat16 cache packs, and this one is {cache_dtype}")

        if (codec := extra_config.get("codec")) is not None:
            if packed:
                raise ValueError("codec: a pool cannot also be packed")
            _check_codec(codec, cache_dtype, has_recurrent_state)

        if extra_config.get("secondary_tiers") and (packed or codec not in (None, *LOSSY)):
            raise ValueError(
                f"secondary_tiers: they move pages as they lie in the pool, and {'a packed pool' if packed else codec} "
                "keeps what does not fit a page elsewhere; use a plain pool or a lossy codec"
            )

        quota: Any = extra_config.get("block_quota")
        if isinstance(quota, bool) or not isinstance(quota, Integral | None):
            raise TypeError(f"block_quota: expected an integer, found {quota!r}")
        if quota is not None and quota < 1:
            raise ValueError(f"block_quota: expected 1 or more, found {quota}")
        return cls(None if quota is None else int(quota), packed, codec)


def _check_codec(codec: Any, cache_dtype: str, has_recurrent_state: bool) -> None:
    """The pool knows which codecs there are, and what each makes of a type."""
    rows: list[Any] = [np.empty((2, 4096), np.int8)]
    value_type = WIDEST_TYPES.get(cache_dtype)
    slots = kv.HostPool.slots_for(rows, 1 << 30, codec=codec, fields=value_type and f"64 {value_type}")
    if value_type is None:
        raise ValueError(f"codec: it takes a cache of {', '.join(WIDEST_TYPES)}, and this one is {cache_dtype}")
    if slots <= kv.HostPool.slots_for(rows, 1 << 30):
        raise ValueError(f"codec: {codec} saves nothing on a cache of {cache_dtype}")
    if has_recurrent_state and codec in LOSSY:
        raise ValueError("codec: this model has recurrent state, which vLLM keeps in the same bytes as keys and values")
