"""Our gauge among vLLM's metrics."""

from typing import Any

from longshore.integrations.vllm._engine.classes import Sizing
from longshore.integrations.vllm._engine.misfit import MisfitError, assuming, expect, log

# vLLM lists and unregisters only the metrics with its prefix.
HELD_TOKENS = "vllm:longshore_held_tokens"


def metric_definitions() -> dict[str, Any]:
    """vLLM exports the pool's room and its traffic, but not how much it holds."""
    with assuming("a spec can define a gauge"):
        from vllm.v1.kv_offload.base import OffloadingGaugeMetadata

        return {HELD_TOKENS: OffloadingGaugeMetadata("Tokens in Longshore's host pool, or on their way into it.")}


def export_held_tokens(manager: Any, size: Sizing) -> None:
    """Adds the gauge to the manager's statistics. Offloading works without it, so a misfit is only a warning."""
    try:
        with assuming("its manager counts its free chunks, and reports gauges"):
            from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats

            own_stats, free_chunks = manager.get_stats, manager._get_num_free_chunks  # noqa: SLF001
            expect(free_chunks(), size.chunks)

            def get_stats() -> Any:
                stats = own_stats() or OffloadingConnectorStats()
                stats.set_gauge(HELD_TOKENS, (size.tokens or 0) * (size.chunks - free_chunks()) // max(size.chunks, 1))
                return stats

            get_stats()
            manager.get_stats = get_stats
    except MisfitError as misfit:
        log.warning("%s is off. %s", HELD_TOKENS, misfit)
