"""Tells every process what all pipeline stages' blocks hold, so that all arrive at one size of a coded pool.

A spec is not told that. Only the executor sees every worker's plan; the scheduler's is the first worker's, and until
0.34 it has lost all but one kind of layer from each group.
"""

import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from longshore.integrations.vllm._engine import configuration, pages
from longshore.integrations.vllm._engine.misfit import assuming, expect

_STAGES = "longshore_stages"


def share_stages() -> None:
    """From now on, as an executor hands out the plans, the stages go into the extra config of each use of a codec.

    It does nothing in a process that has not imported the executor.
    """
    executor: Any = getattr(sys.modules.get("vllm.v1.executor.abstract"), "Executor", None)
    initialize = getattr(executor, "initialize_from_config", None)
    if initialize is None or hasattr(initialize, _STAGES):
        return

    @functools.wraps(initialize)
    def share_and_initialize(self: Any, *args: Any, **kwargs: Any) -> Any:
        if any(extra.get("codec") for extra in configuration.uses(getattr(self, "vllm_config", None))):
            stages = _read_stages(self, *args, **kwargs)
            _keep(self, stages)
            self.collective_rpc(_keep, args=(stages,))
        return initialize(self, *args, **kwargs)

    setattr(share_and_initialize, _STAGES, True)
    executor.initialize_from_config = share_and_initialize


def _read_stages(executor: Any, kv_cache_configs: list[Any]) -> list[pages.Stage]:
    with assuming("an executor has a plan for each worker, stage by stage"):
        parallel = executor.vllm_config.parallel_config
        count, sees_all = parallel.pipeline_parallel_size, len(kv_cache_configs) == parallel.world_size
        workers = list(zip(kv_cache_configs, executor.collective_rpc(pages.fp8_types), strict=True))
    if count > 1 and not sees_all:
        raise ValueError("codec: under an external launcher, pipeline stages cannot agree on the pool's size")
    stages = [pages.read_stage(*worker) for worker in workers[:: len(workers) // count]]
    if not all(stage.runs for stage in stages):
        raise ValueError("codec: a pipeline stage has no cache to offload")
    return stages


def _keep(executor_or_worker: Any, stages: list[pages.Stage]) -> None:
    for extra in configuration.uses(executor_or_worker.vllm_config):
        if extra.get("codec"):
            extra[_STAGES] = stages


def shared_stages(extra_config: Mapping[str, Any]) -> list[pages.Stage]:
    if _STAGES not in extra_config:
        raise ValueError("codec: Longshore's plug-in has not seen the cache's plan; VLLM_PLUGINS must allow longshore")
    return list(extra_config[_STAGES])


def probe_executor() -> None:
    with assuming("an Executor hands its workers their KVCacheConfigs, and can call a function in them"):
        from vllm.v1.executor.abstract import Executor

        expect(list(inspect.signature(Executor.initialize_from_config).parameters), ["self", "kv_cache_configs"])
        expect("args" in inspect.signature(Executor.collective_rpc).parameters, True)
