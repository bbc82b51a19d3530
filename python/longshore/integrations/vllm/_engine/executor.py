"""Tells every process what all pipeline stages' blocks hold, so that all lay out a coded or tiered pool alike.

A spec is not told that. Only the executor sees every worker's plan; the scheduler's is the first worker's, and until
0.34 it has lost all but one kind of layer from each group.
"""

import functools
import inspect
import socket
import sys
import uuid
from collections.abc import Mapping
from typing import Any

from longshore.integrations.vllm._engine import configuration, pages
from longshore.integrations.vllm._engine.misfit import assuming, expect

ADDED_KEYS = _STAGES, _REGION = "longshore_stages", "longshore_region"


def needing_stages(extra_config: Mapping[str, Any]) -> str | None:
    """The setting that needs the stages, if one does."""
    return next(filter(extra_config.get, ("secondary_tiers", "codec")), None)


def share_stages() -> None:
    """From now on, as an executor hands out the plans, the stages go into the extra config of each use that needs them.

    It does nothing in a process that has not imported the executor.
    """
    executor: Any = getattr(sys.modules.get("vllm.v1.executor.abstract"), "Executor", None)
    initialize = getattr(executor, "initialize_from_config", None)
    if initialize is None or hasattr(initialize, _STAGES):
        return

    @functools.wraps(initialize)
    def share_and_initialize(self: Any, *args: Any, **kwargs: Any) -> Any:
        if settings := set(filter(None, map(needing_stages, configuration.uses(getattr(self, "vllm_config", None))))):
            if "secondary_tiers" in settings:
                _check_all_share_a_machine(self)
            # Not the engine's id, which a restart may bring back beside a region that a killed server has left.
            shared = _read_stages(" and ".join(sorted(settings)), self, *args, **kwargs), uuid.uuid4().hex
            _keep(self, *shared)
            self.collective_rpc(_keep, args=shared)
        return initialize(self, *args, **kwargs)

    setattr(share_and_initialize, _STAGES, True)
    executor.initialize_from_config = share_and_initialize


def _check_all_share_a_machine(executor: Any) -> None:
    with assuming("an executor can call a function in its workers"):
        hosts, ranks = executor.collective_rpc(_host), executor.vllm_config.parallel_config.world_size
    if hosts != [_host(executor)] * ranks:
        raise ValueError("secondary_tiers: they need one scheduler, and all its workers on its machine")


def _host(executor_or_worker: Any) -> str:
    return socket.gethostname()


def _read_stages(setting: str, executor: Any, kv_cache_configs: list[Any]) -> list[pages.Stage]:
    with assuming("an executor has a plan for each worker, stage by stage"):
        parallel = executor.vllm_config.parallel_config
        count, sees_all = parallel.pipeline_parallel_size, len(kv_cache_configs) == parallel.world_size
        workers = list(zip(kv_cache_configs, executor.collective_rpc(pages.fp8_types), strict=True))
    if count > 1 and not sees_all:
        raise ValueError(f"{setting}: under an external launcher, pipeline stages cannot agree on the pool's size")
    stages = [pages.read_stage(*worker) for worker in workers[:: len(workers) // count]]
    if not all(stage.runs for stage in stages):
        raise ValueError(f"{setting}: a pipeline stage has no cache to offload")
    return stages


def _keep(executor_or_worker: Any, stages: list[pages.Stage], unique: str) -> None:
    for number, extra in enumerate(configuration.uses(executor_or_worker.vllm_config)):
        if needing_stages(extra):
            extra[_STAGES], extra[_REGION] = stages, f"longshore_{unique}_{number}"


def shared_stages(extra_config: Mapping[str, Any]) -> list[pages.Stage]:
    if _STAGES not in extra_config:
        cause = "Longshore's plug-in has not seen the cache's plan; VLLM_PLUGINS must allow longshore"
        raise ValueError(f"{needing_stages(extra_config)}: {cause}")
    return list(extra_config[_STAGES])


def shared_region_name(extra_config: Mapping[str, Any]) -> str:
    return str(extra_config[_REGION])


def probe_executor() -> None:
    with assuming("an Executor hands its workers their KVCacheConfigs, and can call a function in them"):
        from vllm.v1.executor.abstract import Executor

        expect(list(inspect.signature(Executor.initialize_from_config).parameters), ["self", "kv_cache_configs"])
        expect("args" in inspect.signature(Executor.collective_rpc).parameters, True)
