"""The offloading spec: vLLM's own sizing and eviction, with our worker."""

import uuid
from typing import Any

from vllm.distributed import parallel_state
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from longshore.integrations.vllm._worker import Worker


class LongshoreSpec(CPUOffloadingSpec):  # type: ignore[misc]
    """vLLM's `CPUOffloadingSpec` over a Longshore pool. It takes the same settings, `block_quota` and `packed`."""

    def __init__(self, config: Any) -> None:
        if tiers := config.extra_config.get("secondary_tiers"):
            names = ", ".join(str(tier.get("type") if isinstance(tier, dict) else tier) for tier in tiers)
            raise ValueError(
                f"secondary_tiers ({names}): LongshoreSpec has no disk or remote tiers; use TieringOffloadingSpec"
            )
        if config.canonical_layout:
            raise ValueError("canonical_layout: it serves secondary_tiers, which LongshoreSpec does not have")
        self._packed = config.extra_config.get("packed", False)
        if not isinstance(self._packed, bool):
            raise TypeError(f"packed: expected true or false, found {self._packed!r}")
        if self._packed and config.model.dtype != "bfloat16":
            raise ValueError(f"packed: only a bfloat16 cache packs, and this one is {config.model.dtype}")
        super().__init__(config)

    def _uses_shared_region(self) -> bool:
        """Ranks that hold the same data share one pool of ours on every platform, ROCm included."""
        return True

    def create_worker(self, kv_caches: Any) -> Worker:
        """This rank's worker, with its pool pinned."""
        return Worker(
            kv_caches,
            chunks=self.num_chunks,
            blocks_per_chunk=self.blocks_per_chunk,
            block_quota=self.extra_config.get("block_quota"),
            packed=self._packed,
            name=self._shared_name() if self.replicated_layout else None,
        )

    def _shared_name(self) -> str:
        name = f"vllm {self.config.engine_id}"
        if parallel_state.model_parallel_is_initialized():
            # Two servers on one host may have been given the same engine_id.
            name += " " + parallel_state.get_tp_group().broadcast_object(uuid.uuid4().hex, src=0)
        return name
