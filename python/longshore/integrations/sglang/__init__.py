"""Carries SGLang's HiCache transfers, when `LONGSHORE_SGLANG=1` is set. See `docs/sglang.md`."""

import logging
from typing import Any

from longshore.integrations._counters import Totals
from longshore.integrations.sglang._settings import switch

__all__ = ["counters"]

_log = logging.getLogger(__name__)


def counters(host_pool: Any) -> dict[str, Totals] | None:
    """The "save" and "load" totals of one of SGLang's host pools, or None if SGLang's own code carries it.

    Pools that share their slots, as an indexer does with its KV cache, are counted together.
    """
    carrier = getattr(host_pool, "longshore_carrier", None)
    return None if carrier is None else carrier.tally.counters.totals()


def _load_plugin() -> None:
    """The entry point that SGLang calls in each of its processes."""
    if not switch("LONGSHORE_SGLANG"):
        return
    try:
        from longshore.integrations.sglang import _hooks

        _hooks.register()
    except Exception as cause:
        _log.error("LONGSHORE IS OFF, though LONGSHORE_SGLANG is set: this SGLang is not one it can hook: %s", cause)
