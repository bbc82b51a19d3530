"""The offloading spec: vLLM's own sizing and eviction, with our worker."""

import uuid
from collections.abc import Mapping
from typing import Any

from longshore.integrations import _shared_memory
from longshore.integrations._codecs import LOSSY
from longshore.integrations.vllm import _codes
from longshore.integrations.vllm._blocks import plain_pieces
from longshore.integrations.vllm._engine import classes, configuration, executor, jobs, metrics, pages, tiers
from longshore.integrations.vllm._engine.misfit import log
from longshore.integrations.vllm._settings import Settings
from longshore.integrations.vllm._worker import Worker

_CPUOffloadingSpec: Any = classes.spec_base()


def checked_settings(extra_config: Mapping[str, Any], cache_dtype: str, has_recurrent_state: bool = False) -> Settings:
    """Also tries all that they need of vLLM, as far as that takes neither a model nor a GPU."""
    classes.probe_classes(Worker)
    jobs.probe_jobs()
    settings = Settings.read(extra_config, cache_dtype, has_recurrent_state)
    if executor.needing_stages(extra_config):
        pages.probe_pages()
        executor.probe_executor()
    if extra_config.get("secondary_tiers"):
        tiers.probe_tiers(extra_config)
    return settings


def _vllms_spec(extra_config: Mapping[str, Any]) -> Any:
    """vLLM asks the class that it was given, and not the one that is made."""
    return tiers.spec_base() if extra_config.get("secondary_tiers") else _CPUOffloadingSpec


class LongshoreSpec(_CPUOffloadingSpec):  # type: ignore[misc]
    """vLLM's `CPUOffloadingSpec` over a Longshore pool, or with `secondary_tiers` its `TieringOffloadingSpec`.

    It adds `block_quota`, `packed` and `codec` to their settings.
    """

    def __new__(cls, config: Any) -> "LongshoreSpec":
        if cls is LongshoreSpec and configuration.extra_config_and_dtype(config)[0].get("secondary_tiers"):
            from longshore.integrations.vllm._tiered_spec import TieredSpec

            return object.__new__(TieredSpec)
        return object.__new__(cls)

    def __init__(self, config: Any) -> None:
        extra_config, cache_dtype = configuration.extra_config_and_dtype(config)
        self._settings = checked_settings(extra_config, cache_dtype)
        super().__init__(classes.with_budget(config))
        classes.decline_async_init(self)
        if executor.needing_stages(extra_config):
            self._stages = executor.shared_stages(extra_config)
            self._make_room(self._settings.codec)
        self._sizing, self._has_adopted = classes.sizing(self), False

    def _make_room(self, codec: str | None) -> None:
        if codec:
            _codes.check_contents(self._stages, codec)
        plain = classes.sizing(self)
        chunks, size = self._count_chunks(classes.budget(self), plain.blocks_per_chunk)
        classes.resize(self, chunks, size)
        if codec in LOSSY:
            log.warning(
                "Longshore's codec %s loses precision: a host hit brings back keys and values that differ from those "
                "computed. It holds %d chunks where a plain pool holds %d.",
                codec,
                chunks,
                plain.chunks,
            )
        elif codec:
            log.info("Longshore's codec %s holds %d chunks where a plain pool holds %d.", codec, chunks, plain.chunks)

    def _count_chunks(self, budget: classes.Budget, blocks_per_chunk: int) -> tuple[int, int]:
        """How many fit, and their bytes in all pools."""
        self._room = _codes.find_room(self._stages, budget, self._settings.codec, blocks_per_chunk)
        return self._room.chunks, budget.bytes

    @classmethod
    def build_metric_definitions(cls, extra_config: dict[str, Any]) -> dict[str, Any]:
        """vLLM's own, and the tokens that the pool holds."""
        return {**_vllms_spec(extra_config).build_metric_definitions(extra_config), **metrics.metric_definitions()}

    @classmethod
    def get_extra_config_keys(cls, extra_config: Mapping[str, Any]) -> frozenset[str]:
        """vLLM's own, and ours."""
        theirs = classes.accepted_keys(_vllms_spec(extra_config), extra_config)
        return theirs.union(Settings._fields, executor.ADDED_KEYS, ["secondary_tiers"])

    @classmethod
    def config_info_keys(cls, extra_config: dict[str, Any]) -> Any:
        """vLLM's own."""
        return _vllms_spec(extra_config).config_info_keys(extra_config)

    def get_manager(self) -> Any:
        """vLLM's own, which also reports the tokens that the pool holds."""
        manager = super().get_manager()
        if not self._has_adopted:
            self._has_adopted = True
            self._adopt(manager)
        return manager

    def _adopt(self, manager: Any) -> None:
        metrics.export_held_tokens(manager, self._sizing)

    def _uses_shared_region(self) -> bool:
        """vLLM asks before it sizes the pool or picks the ranks that store. If not, each rank gets its share."""
        wanted = classes.wanted_sharing(self)
        if obstacle := wanted and _shared_memory.obstacle(*wanted):
            log.warning("Longshore gives each rank its share of the pool, and a copy of its own: %s", obstacle)
        return not obstacle

    def create_worker(self, kv_caches: Any) -> Worker:
        """This rank's worker, with its pool pinned."""
        cache, name = jobs.read_cache(kv_caches), self._shared_name() if classes.wanted_sharing(self) else None
        if not self._settings.codec:
            return Worker(kv_caches, plain_pieces(cache), self._sizing, self._settings, name)
        stage = pages.own_stage(self._stages, self.config, cache)
        pieces = _codes.coded_pieces(self._stages[stage], self._settings.codec)
        return Worker(kv_caches, pieces, self._sizing, self._settings, name, self._room.pool_bytes[stage])

    def _shared_name(self) -> str | None:
        # Two servers on one host may have been given the same engine_id.
        suffix = classes.from_first_rank(uuid.uuid4().hex if self._sizing.is_shared else "")
        if suffix is not None and bool(suffix) != self._sizing.is_shared:
            raise RuntimeError(
                "cpu_bytes_to_use: only some of the hosts can share so large a pool among their ranks; "
                f"lower it, or set {_shared_memory.POOL_MEMORY}=driver on all of them"
            )
        if not self._sizing.is_shared:
            return None
        return f"vllm {self._sizing.engine_id}" + (f" {suffix}" if suffix else "")
