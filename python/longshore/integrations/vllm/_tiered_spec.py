"""What `LongshoreSpec` is where there are secondary tiers: vLLM's tiering over pages of ours."""

from typing import Any

from longshore import kv
from longshore.integrations import _shared_memory
from longshore.integrations.vllm import _tiers
from longshore.integrations.vllm._blocks import Group
from longshore.integrations.vllm._codes import coded_pieces
from longshore.integrations.vllm._engine import classes, executor, jobs, pages, tiers
from longshore.integrations.vllm._engine.misfit import log
from longshore.integrations.vllm._settings import Settings
from longshore.integrations.vllm._spec import LongshoreSpec
from longshore.integrations.vllm._worker import Worker

_TieringOffloadingSpec: Any = tiers.spec_base()


class TieredSpec(LongshoreSpec, _TieringOffloadingSpec):  # type: ignore[misc]
    """Every rank's pool lies in the region that the tiers read and write."""

    def _uses_shared_region(self) -> bool:
        """Each rank pins the whole region either way, so a copy for each would spare nothing."""
        return True

    def _count_chunks(self, budget: classes.Budget, blocks_per_chunk: int) -> tuple[int, int]:
        if obstacle := _shared_memory.rocm_obstacle(budget.bytes, self.config.parallel.world_size):
            raise ValueError(f"cpu_bytes_to_use: every rank pins the tiers' whole region, and {obstacle}")
        codec, layout = self._settings.codec, self.config.kv_cache_layout
        self._chunk = _tiers.Chunk(self._stages, budget.pools, codec, blocks_per_chunk, layout)
        self._model = tiers.rename_model(self, f"-{self._chunk.name}")
        region = executor.shared_region_name(self.extra_config)
        row_bytes = tiers.shape_region(self, region, [own.nbytes for own in self._chunk.formats])
        if budget.bytes < row_bytes:
            raise ValueError(f"cpu_bytes_to_use: the tiers need room for a chunk, of {row_bytes} bytes")
        return budget.bytes // row_bytes, budget.bytes - budget.bytes % row_bytes

    def _adopt(self, manager: Any) -> None:
        tiers.unlink_region(self)
        tiers.guard(manager, _tiers.Seals(self._chunk, self._model))
        super()._adopt(manager.primary_tier)
        log.info("Longshore seals the tiers' chunks of %d bytes, as those of %s", self.kv_bytes_per_chunk, self._model)

    def create_worker(self, kv_caches: Any) -> Worker:
        """This rank's worker, with the region pinned."""
        cache, pool = jobs.read_cache(kv_caches), 0 if self._sizing.is_shared else self.config.parallel.rank
        stage = self._stages[pages.own_stage(self._stages, self.config, cache)]
        region = tiers.Region(self, pool, cache.tensors[0].is_cuda)
        try:
            return _TieredWorker(kv_caches, stage, self._sizing, self._settings, region, self._chunk, pool)
        except BaseException:
            region.close()
            raise


class _TieredWorker(Worker):
    def __init__(
        self,
        kv_caches: Any,
        stage: pages.Stage,
        size: classes.Sizing,
        settings: Settings,
        region: tiers.Region,
        chunk: _tiers.Chunk,
        pool: int,
    ) -> None:
        self._stage, self._region, self._chunk, self._number = stage, region, chunk, pool
        super().__init__(kv_caches, coded_pieces(stage, settings.codec), size, settings, None)

    def _make_pool(self, layers: list[Any], slots: int, options: dict[str, Any]) -> kv.HostPool:
        found = kv.PageFormat(layers, **{name: options[name] for name in ("page_slots", "codec", "fields")})
        if found.identity != self._chunk.formats[self._number].identity:
            raise RuntimeError("secondary_tiers: this rank's pages would not be those that the scheduler counts on")
        own = self._chunk.pages(self._region.rows(), self._number)
        self._eraser = _tiers.Eraser(self._stage, layers[0][0].device, own, options)
        return kv.HostPool(layers, slots, pages=own, **options)

    def _beside_save(self, group: Group, slots: Any, stream: Any) -> list[kv.Transfer]:
        return self._eraser.erase_around(group, slots, stream)

    def shutdown(self) -> None:
        """Also unmaps the region."""
        super().shutdown()
        self._eraser.close()
        self._region.close()
