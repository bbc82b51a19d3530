"""The offloading spec: vLLM's own sizing and eviction, with our worker."""

import uuid
from typing import Any

from longshore.integrations.vllm._engine import classes, configuration, jobs, metrics
from longshore.integrations.vllm._settings import Settings
from longshore.integrations.vllm._worker import Worker

_CPUOffloadingSpec: Any = classes.spec_base()


class LongshoreSpec(_CPUOffloadingSpec):  # type: ignore[misc]
    """vLLM's `CPUOffloadingSpec` over a Longshore pool. It takes the same settings, `block_quota` and `packed`."""

    def __init__(self, config: Any) -> None:
        classes.probe_classes(Worker)
        jobs.probe_jobs()
        self._settings = Settings.read(*configuration.extra_config_and_dtype(config))
        super().__init__(config)
        classes.decline_async_init(self)
        self._sizing, self._is_exporting = classes.sizing(self), False

    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        """vLLM's own, and the tokens that the pool holds."""
        return {**super().build_metric_definitions(extra_config), **metrics.metric_definitions()}

    def get_manager(self) -> Any:
        """vLLM's own, which also reports the tokens that the pool holds."""
        manager = super().get_manager()
        if not self._is_exporting:
            self._is_exporting = True
            metrics.export_held_tokens(manager, self._sizing)
        return manager

    def _uses_shared_region(self) -> bool:
        """Ranks that hold the same data share one pool of ours on every platform, ROCm included."""
        return True

    def create_worker(self, kv_caches: Any) -> Worker:
        """This rank's worker, with its pool pinned."""
        return Worker(kv_caches, self._sizing, self._settings, self._shared_name() if self._sizing.is_shared else None)

    def _shared_name(self) -> str:
        # Two servers on one host may have been given the same engine_id.
        suffix = classes.from_first_rank(uuid.uuid4().hex)
        return f"vllm {self._sizing.engine_id}" + (f" {suffix}" if suffix else "")
