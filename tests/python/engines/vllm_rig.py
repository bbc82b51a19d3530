"""vLLM's real spec factory, and its connector's worker, which hands each job over in that version's form."""

import dataclasses
import inspect
import itertools
import uuid
from unittest import mock

import stand_ins

stand_ins.for_vllm()

from vllm.distributed.kv_transfer.kv_connector.v1.offloading import common  # noqa: E402
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker  # noqa: E402
from vllm.platforms import current_platform  # noqa: E402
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
    parallel = dict(rank=rank, world_size=ranks, tp_size=ranks, pp_size=1, pcp_size=1, dcp_size=1)
    parallel |= dict(data_parallel_index=0, data_parallel_size=1, data_parallel_rank_local=None)
    if "local_world_size" in inspect.signature(config.OffloadingParallelConfig).parameters:
        parallel["local_world_size"] = ranks
    return OffloadingSpecFactory.create_spec(
        config.OffloadingConfig(
            groups=(config.OffloadingGroupConfig(16, ("layer",), 0),),
            worker_kv_bytes_per_block=block_bytes,
            enable_kv_cache_events=False,
            extra_config={"cpu_bytes_to_use": chunks * chunk_bytes, **extra},
            engine_id=engine_id or uuid.uuid4().hex,
            model=config.OffloadingModelConfig("model", dtype, max_model_len=1024),
            cache=config.OffloadingCacheConfig(16, per_chunk),
            parallel=config.OffloadingParallelConfig(**parallel, is_parallelism_agnostic=False),
            **more,
        )
    )


def with_any_device():
    """vLLM's `get_worker` asks for a GPU."""
    if not hasattr(cpu_spec, "get_device_runtime"):
        return mock.patch.object(current_platform, "is_cuda_alike", lambda: True)
    runtime = type(cpu_spec.get_device_runtime())
    return mock.patch.object(runtime, "capabilities", dataclasses.replace(runtime.capabilities, cpu_offload=True))


class Driven:
    """A spec's worker, with the `connector` that drives it."""

    def __init__(self, connector):
        self.connector = connector

    def __getattr__(self, name):
        return getattr(self.connector.worker, name)


def worker(kv_caches, chunks, extra=LONGSHORE, **options):
    made = spec(sum(cache.page_size_bytes for cache in kv_caches.tensors), chunks, extra, **options)
    connector = OffloadingConnectorWorker(made, None, None)
    with mock.patch.object(cpu_spec, "_all_workers_barrier"), with_any_device():  # There are no others to meet.
        connector._init_worker(kv_caches)
    return Driven(connector)


def job(blocks, chunks, sizes=None, positions=None):
    """The GPU's side and the host's."""
    sizes = sizes or [len(blocks)]
    return base.GPULoadStoreSpec(blocks, sizes, positions or [0] * len(sizes)), CPULoadStoreSpec(chunks)


def step(worker, loads=None, stores=None):
    metadata = common.OffloadingConnectorMetadata(load_jobs=loads or {}, store_jobs=stores or {})
    worker.connector.prepare_store_kv(metadata)
    worker.connector.start_kv_transfers(metadata)


def store(worker, gpu, host):
    job_id = next(job_ids)
    step(worker, stores={job_id: common.TransferJob("request", gpu, host)})
    return job_id


def load(worker, gpu, host, expedited=False):
    """The connector waits for an expedited one."""
    job_id = next(job_ids)
    step(worker, loads={job_id: common.TransferJob("request", host, gpu, sync=expedited)})
    return job_id


def flush(worker, gpu, host):
    """A store of blocks that the model is about to use for another request."""
    job_id = next(job_ids)
    stores = {job_id: common.TransferJob("request", gpu, host)}
    worker.connector.handle_preemptions(common.OffloadingConnectorMetadata({}, stores, jobs_to_flush={job_id}))
    return job_id


def finish(worker, job_id):
    worker.wait({job_id})
    (result,) = worker.get_finished()
    assert (result.job_id, result.success) == (job_id, True)
    return result
