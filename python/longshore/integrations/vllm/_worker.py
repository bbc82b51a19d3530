"""The worker: vLLM's jobs as transfers of a pool."""

import time
from collections import deque
from typing import Any, NamedTuple

import torch

from longshore import kv
from longshore.integrations._counters import Counters, Totals
from longshore.integrations.vllm._blocks import Group, Piece, arrange, as_bfloat16, blocks_and_slots
from longshore.integrations.vllm._engine import classes, jobs
from longshore.integrations.vllm._engine.misfit import log
from longshore.integrations.vllm._settings import Settings

_OffloadingWorker: Any = classes.worker_base()


class _Job(NamedTuple):
    id: int
    transfers: list[kv.Transfer]
    bytes: int

    def has_ended(self) -> bool:
        return all(transfer.done() for transfer in self.transfers)


class _Queue:
    """Jobs that run in the order in which they came."""

    def __init__(self, direction: str, device: Any) -> None:
        self.direction = direction
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.jobs: deque[_Job] = deque()


class Worker(_OffloadingWorker):  # type: ignore[misc]
    """One rank's transfers. A job that fails raises, from the call that submits it or that finds it ended."""

    def __init__(
        self,
        kv_caches: Any,
        pieces: list[Piece],
        size: classes.Sizing,
        settings: Settings,
        name: str | None,
        most_bytes: int | None = None,
    ) -> None:
        cache = jobs.read_cache(kv_caches)
        layers, fields, self._groups = arrange(cache.tensors, pieces, len(cache.reaches))
        self._read_job, self._result = jobs.job_reader(kv_caches), classes.result_type()
        if settings.packed:
            layers = [tuple(map(as_bfloat16, layer)) for layer in layers]
        self._blocks_per_chunk, start = size.blocks_per_chunk, time.monotonic()
        slots = size.chunks * size.blocks_per_chunk
        options = {"page_slots": size.blocks_per_chunk, "name": name, "fields": fields, **settings._asdict()}
        if most_bytes is not None and (fitting := kv.HostPool.slots_for(layers, most_bytes, **options)) < slots:
            raise RuntimeError(
                f"codec: the scheduler counts on {slots} blocks, but this rank's {most_bytes} bytes hold only {fitting}"
            )
        # vLLM starts even if not one chunk fits, and then submits no jobs.
        self._pool = self._make_pool(layers, max(slots, 1), options)
        log.info(
            "Longshore carries KV offloading: %d chunks, %.2f GB pinned in %.1f s, block quota %d%s%s%s",
            size.chunks,
            self._pool.nbytes / 1e9,
            time.monotonic() - start,
            self._pool.block_quota,
            ", packed" if settings.packed else f", codec {settings.codec}" if settings.codec else "",
            ", shared by all ranks" if size.is_shared else "",
            "" if size.tokens is None else f", room for {size.tokens} tokens",
        )
        self._counters = Counters(log, "KV offloading")
        self._queues = [_Queue(direction, layers[0][0].device) for direction in ("save", "load", "load")]
        self._stores, self._loads, self._expedited_loads = self._queues

    def submit_store(self, job_id: int, src_spec: Any, dst_spec: Any) -> bool:
        """Starts saving GPU blocks to host chunks, after the model's work so far."""
        return self._submit(self._stores, job_id, src_spec, dst_spec)

    def submit_load(self, job_id: int, src_spec: Any, dst_spec: Any, expedited: bool = False) -> bool:
        """Starts loading host chunks into GPU blocks. An expedited load does not queue behind the others."""
        return self._submit(self._expedited_loads if expedited else self._loads, job_id, dst_spec, src_spec)

    def get_finished(self) -> list[Any]:
        """The jobs that have ended since the last call. It does not wait."""
        results = []
        for queue in self._queues:
            while queue.jobs and queue.jobs[0].has_ended():
                job = queue.jobs.popleft()
                seconds = sum(transfer.seconds or 0.0 for transfer in job.transfers)
                results.append(self._result(job.id, True, job.bytes, seconds))
        return results

    def wait(self, job_ids: set[int]) -> None:
        """Waits for these jobs to end."""
        for queue in self._queues:
            for job in queue.jobs:
                if job.id in job_ids:
                    for transfer in job.transfers:
                        transfer.synchronize()

    def make_compute_wait(self, job_ids: set[int]) -> None:
        """Has the model's next work wait for these jobs, and for any queued behind them. The host does not wait."""
        for queue in self._queues:
            if queue.stream is not None and any(job.id in job_ids and not job.has_ended() for job in queue.jobs):
                torch.cuda.current_stream(queue.stream.device_index).wait_stream(queue.stream)

    def shutdown(self) -> None:
        """Waits for the GPU, frees the pool and logs its totals."""
        for queue in self._queues:
            queue.jobs.clear()
        self._pool.close()
        self._counters.report()

    def counters(self) -> dict[str, Totals]:
        """The "save" and "load" totals of this rank."""
        return self._counters.totals()

    def _make_pool(self, layers: list[Any], slots: int, options: dict[str, Any]) -> kv.HostPool:
        return kv.HostPool(layers, slots, **options)

    def _beside_save(self, group: Group, slots: Any, stream: Any) -> list[kv.Transfer]:
        """Starts any further transfers that a store needs. The job waits for them too."""
        return []

    def _submit(self, queue: _Queue, job_id: int, gpu_spec: Any, host_spec: Any) -> bool:
        shares = blocks_and_slots(self._read_job(gpu_spec, host_spec), self._blocks_per_chunk)
        work = [(group, *share) for group, share in zip(self._groups, shares, strict=True) if len(share[0])]
        if queue.stream is not None:
            # The model may still be writing the blocks of a store, or zeroing those of a load.
            queue.stream.wait_stream(torch.cuda.current_stream(queue.stream.device_index))
        send = self._pool.save if queue is self._stores else self._pool.load
        transfers = [send(blocks, slots, group.layers, queue.stream) for group, blocks, slots in work]
        saves = work if queue is self._stores else []
        others = [own for group, _, slots in saves for own in self._beside_save(group, slots, queue.stream)]
        size = sum(group.block_bytes * len(blocks) for group, blocks, _ in work)
        queue.jobs.append(_Job(job_id, transfers + others, size))
        for transfer in transfers:
            self._counters.add(queue.direction, transfer)
        return True
