"""A vLLM engine with no model: its own configuration, cache, scheduler, connector and metrics."""

import copy
import inspect
import itertools
import json
import pickle
import zlib
from types import SimpleNamespace
from unittest import mock

import prometheus_client
import torch
import vllm_rig as rig
from vllm import ModelRegistry, SamplingParams
from vllm.config import KVTransferConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.metrics.loggers import LoggingStatLogger, PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache
from vllm_layers import BLOCK_TOKENS, attention

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PAGE_BYTES, WINDOW = 8192, 32
DENSE = (attention(), attention())


class Weightless(torch.nn.Module):
    """vLLM would start a process to inspect one of its own models."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


ModelRegistry.register_model("Weightless", Weightless)


def offloading(extra=rig.LONGSHORE, **more):
    """As in `--kv-transfer-config`."""
    extra = {"cpu_bytes_to_use": 1 << 20, **extra, **more}
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def configure(folder, transfer, model=None, **arguments):
    """What `vllm serve` does before it starts its engine."""
    shape = dict(hidden_size=128, num_attention_heads=2, num_hidden_layers=2, max_position_embeddings=256)
    described = dict(architectures=["Weightless"], model_type="llama", dtype="bfloat16", **shape)
    (folder / "config.json").write_text(json.dumps(described | (model or {})))
    with mock.patch.object(current_platform, "device_type", DEVICE.type):
        return EngineArgs(
            model=str(folder),
            served_model_name="model",
            skip_tokenizer_init=True,
            enforce_eager=True,
            async_scheduling=False,
            block_size=BLOCK_TOKENS,
            kv_transfer_config=transfer and KVTransferConfig(**transfer),
            **arguments,
        ).create_engine_config()


class Engine:
    """vLLM's start-up as far as the workers' connectors. `stages` has the layers of each pipeline stage."""

    def __init__(self, folder, transfer, stages, layout="LBHNC", tensor_ranks=1):
        self.config = config = configure(folder, transfer)
        config.scheduler_config.disable_hybrid_kv_cache_manager = False  # vLLM allows it only on a GPU.
        config.cache_config.enable_extensible_kv_cache = False
        parallel, numbers = config.parallel_config, itertools.count()
        parallel.pipeline_parallel_size, parallel.tensor_parallel_size = len(stages), tensor_ranks
        parallel.world_size, parallel.distributed_executor_backend = len(stages) * tensor_ranks, "mp"
        named = [{f"layers.{next(numbers)}.attn": layer for layer in layers} for layers in stages]
        self.workers = [self._worker(rank, named[rank // tensor_ranks]) for rank in range(parallel.world_size)]

        executor = mock.MagicMock(vllm_config=config, collective_rpc=self._call_workers)
        executor.initialize_from_config = lambda plans: Executor.initialize_from_config(executor, plans)
        declared = [{name: layer.declared() for name, layer in worker.layers.items()} for worker in self.workers]
        executor.get_kv_cache_specs.return_value = executor.get_kv_cache_layer_configs.return_value = declared
        executor.get_supported_kv_cache_layouts.return_value = [[layout]]
        executor.determine_available_memory.return_value = [1 << 30] * len(declared)
        executor.compile_or_warm_up_model.return_value = []
        config.cache_config.num_gpu_blocks_override = 80
        self.plan = EngineCore._initialize_kv_caches(mock.MagicMock(model_executor=executor), config)

    def _worker(self, rank, layers):
        """As in a process of its own, it sees nothing that is later written in the connector's configuration."""
        config = copy.copy(self.config)
        for part in ("kv_transfer_config", "parallel_config"):
            setattr(config, part, copy.deepcopy(getattr(config, part)))
        config.parallel_config.rank = rank
        config.compilation_config = copy.copy(config.compilation_config)
        config.compilation_config.static_forward_context = {name: layer.module() for name, layer in layers.items()}
        return SimpleNamespace(vllm_config=config, layers=layers)

    def _call_workers(self, method, args=()):
        method, args = pickle.loads(pickle.dumps((method, args)))
        if method != "initialize_from_config":
            return [method(worker, *args) for worker in self.workers]
        for worker, plan in zip(self.workers, *args, strict=True):
            config, worker.plan = worker.vllm_config, plan
            with set_current_vllm_config(config), rig.with_any_device():
                worker.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, plan)
                worker.caches = allocate_kv_cache(plan, DEVICE, config.cache_config.get_resolved_kv_cache_layout())
                worker.connector.register_kv_caches(worker.caches)


class Server(Engine):
    """A layer's page is bytes that follow from all tokens up to its end. `errors` has those of the pages of hits."""

    def __init__(self, folder, transfer, layers=DENSE, layout="LBHNC"):
        super().__init__(folder, transfer, [layers], layout)
        config, planned, (worker,), self.errors = self.config, self.plan, self.workers, []
        self.layers, self.cache_config = worker.layers, worker.plan
        self.connector, self.caches = worker.connector, worker.caches
        self.is_lossy = transfer["kv_connector_extra_config"].get("codec", "").startswith("lossy")

        block_size, hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(planned, config)
        structure = StructuredOutputManager(config)
        # The last argument asks for statistics, under a name that has changed.
        self.scheduler = Scheduler(
            config, planned, structure, block_size, hash_block_size, mock.MagicMock(), False, True
        )
        kv_cache_utils.init_none_hash(sha256)
        self.hasher = kv_cache_utils.get_request_block_hasher(hash_block_size, sha256)
        self.loggers = PrometheusStatLogger(config), LoggingStatLogger(config)
        self.request_ids = map(str, itertools.count())

    def serve(self, prompt):
        """Steps until the engine is idle. How many tokens it found cached, whose pages it has checked."""
        request = Request(next(self.request_ids), prompt, SamplingParams(max_tokens=1), None, block_hasher=self.hasher)
        self.scheduler.add_request(request)
        cached = []
        while self.scheduler.has_requests():
            plan = self.scheduler.schedule()
            self.connector.handle_preemptions(plan.kv_connector_metadata)
            self.connector.bind_connector_metadata(plan.kv_connector_metadata)
            self.connector.start_load_kv(None)
            cached += [self._forward(new) for new in plan.scheduled_new_reqs]
            self.connector.wait_for_save()
            _, loaded = self.connector.get_finished(plan.finished_req_ids)
            meta = self.connector.build_connector_worker_meta()
            self.connector.clear_connector_metadata()

            ids = list(plan.num_scheduled_tokens)
            has_positions = "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters
            positions = [dict.fromkeys(ids, 0)] if has_positions else []
            output = ModelRunnerOutput(ids, *positions, sampled_token_ids=[[1] for _ in ids])
            output.kv_connector_output = KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=meta)
            work = IterationStats()
            work.num_generation_tokens = len(ids)
            for outputs in self.scheduler.update_from_output(plan, output).values():
                for logger in self.loggers:
                    logger.record(outputs.scheduler_stats, work)
        (tokens,) = cached
        return tokens

    def _forward(self, new):
        for group, blocks in zip(self.cache_config.kv_cache_groups, new.block_ids, strict=True):
            for name, (position, block) in itertools.product(group.layer_names, enumerate(blocks)):
                layer, end = self.layers[name], (position + 1) * BLOCK_TOKENS
                page = self.caches[name][block].view(torch.uint8)
                written = layer.page(len(page), zlib.crc32(f"{name} {new.prompt_token_ids[:end]}".encode()))
                if end > new.num_computed_tokens:
                    page.copy_(written)
                elif not layer.window or end > new.num_computed_tokens - layer.window + 1:
                    assert self.is_lossy or torch.equal(page.cpu(), written), f"{name} has the wrong page at {position}"
                    self.errors.append(layer.error(page.cpu(), written))
        return new.num_computed_tokens

    def forget_gpu_cache(self):
        assert self.scheduler.reset_prefix_cache()
        for cache in self.caches.values():
            cache.zero_()

    def metric(self, name, **labels):
        """As `/metrics` has it."""
        samples = (sample for family in prometheus_client.REGISTRY.collect() for sample in family.samples)
        (found,) = (sample for sample in samples if sample.name == name and labels.items() <= sample.labels.items())
        return found
