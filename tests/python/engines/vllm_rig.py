"""vLLM's real spec factory and job descriptions."""

import itertools
import uuid
from unittest import mock

import stand_ins
import torch

stand_ins.for_vllm()

from vllm.v1.kv_offload import base, config  # noqa: E402
from vllm.v1.kv_offload.cpu import spec as cpu_spec  # noqa: E402
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec  # noqa: E402
from vllm.v1.kv_offload.factory import OffloadingSpecFactory  # noqa: E402

LONGSHORE = {"spec_name": "LongshoreSpec", "spec_module_path": "longshore.integrations.vllm"}

job_ids = itertools.count()


def caches(tensors, groups=None):
    """`groups` has, for each cache group, the bytes that it uses of each tensor's pages."""
    groups = groups or [{n: tensor.shape[1] for n, tensor in enumerate(tensors)}]
    return base.CanonicalKVCaches(
        [base.CanonicalKVCacheTensor(tensor, tensor.shape[1]) for tensor in tensors],
        [[base.CanonicalKVCacheRef(n, used) for n, used in group.items()] for group in groups],
    )


def spec(block_bytes, chunks, extra=LONGSHORE, per_chunk=1, rank=0, ranks=1, engine_id=None, dtype="bfloat16", **more):
    copies = 1 if more.get("replicated_layout") else ranks
    chunk_bytes = -(-block_bytes * per_chunk * copies // 4096) * 4096
    return OffloadingSpecFactory.create_spec(
        config.OffloadingConfig(
            groups=(config.OffloadingGroupConfig(16, ("layer",), 0),),
            worker_kv_bytes_per_block=block_bytes,
            enable_kv_cache_events=False,
            extra_config={"cpu_bytes_to_use": chunks * chunk_bytes, **extra},
            engine_id=engine_id or uuid.uuid4().hex,
            model=config.OffloadingModelConfig("model", dtype),
            cache=config.OffloadingCacheConfig(16, per_chunk),
            parallel=config.OffloadingParallelConfig(rank, ranks, ranks, 1, 1, 1, 0, 1, None, False),
            **more,
        )
    )


def worker(kv_caches, chunks, extra=LONGSHORE, **options):
    made = spec(sum(cache.page_size_bytes for cache in kv_caches.tensors), chunks, extra, **options)
    with mock.patch.object(cpu_spec, "_all_workers_barrier"):  # There are no other workers to meet.
        # `get_worker` only adds that there must be a GPU.
        return made.get_worker(kv_caches) if torch.cuda.is_available() else made.create_worker(kv_caches)


def job(blocks, chunks, sizes=None, positions=None):
    """The GPU's side and the host's."""
    sizes = sizes or [len(blocks)]
    return base.GPULoadStoreSpec(blocks, sizes, positions or [0] * len(sizes)), CPULoadStoreSpec(chunks)


def store(worker, gpu, host):
    job_id = next(job_ids)
    assert worker.submit_store(job_id, gpu, host)
    return job_id


def load(worker, gpu, host, expedited=False):
    job_id = next(job_ids)
    assert worker.submit_load(job_id, host, gpu, expedited=expedited)
    return job_id


def finish(worker, job_id):
    worker.wait({job_id})
    (result,) = worker.get_finished()
    assert (result.job_id, result.success) == (job_id, True)
    return result
