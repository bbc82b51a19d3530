"""A vLLM engine with no model: its own configuration, cache, scheduler, connector and metrics."""

import inspect
import itertools
import json
import zlib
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
from vllm.v1 import kv_cache_interface as kinds
from vllm.v1.core import kv_cache_utils
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.metrics.loggers import LoggingStatLogger, PrometheusStatLogger
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.utils import allocate_kv_cache

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BLOCK_TOKENS, PAGE_BYTES, WINDOW = 16, 8192, 32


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


def layer(window):
    shape = dict(block_size=BLOCK_TOKENS, num_kv_heads=2, head_size=64, dtype=torch.bfloat16)
    if not hasattr(kinds, "KVCacheLayerConfig"):
        return kinds.SlidingWindowSpec(**shape, sliding_window=window) if window else kinds.FullAttentionSpec(**shape)
    if window:
        return managers.SlidingWindowManager.layer_config(kinds.AttentionSpec(**shape), sliding_window=window)
    return managers.FullAttentionManager.layer_config(kinds.AttentionSpec(**shape))


class Server:
    """`windows` has an entry for each layer. A layer's page is bytes that follow from all tokens up to its end."""

    def __init__(self, folder, transfer, windows=(None, None), layout="LBHNC"):
        self.config = config = configure(folder, transfer)
        config.scheduler_config.disable_hybrid_kv_cache_manager = False  # vLLM allows it only on a GPU.
        self.windows = {f"layers.{n}.attn": window for n, window in enumerate(windows)}
        layers = [{name: layer(window) for name, window in self.windows.items()}]
        executor = mock.MagicMock()
        executor.get_kv_cache_specs.return_value = executor.get_kv_cache_layer_configs.return_value = layers
        executor.get_supported_kv_cache_layouts.return_value = [[layout]]
        executor.determine_available_memory.return_value = [40 * PAGE_BYTES * len(windows)]
        executor.compile_or_warm_up_model.return_value = []
        config.cache_config.enable_extensible_kv_cache = False
        planned = EngineCore._initialize_kv_caches(mock.MagicMock(model_executor=executor), config)
        ((self.cache_config,),) = executor.initialize_from_config.call_args.args

        with set_current_vllm_config(config), rig.with_any_device():
            self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, self.cache_config)
            resolved = config.cache_config.get_resolved_kv_cache_layout()
            self.caches = allocate_kv_cache(self.cache_config, DEVICE, resolved)
            self.connector.register_kv_caches(self.caches)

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
                end, page = (position + 1) * BLOCK_TOKENS, self.caches[name][block]
                seed = zlib.crc32(f"{name} {new.prompt_token_ids[:end]}".encode())
                values = torch.randn(page.shape, generator=torch.Generator().manual_seed(seed)).to(page)
                if end > new.num_computed_tokens:
                    page.copy_(values)
                elif not self.windows[name] or end > new.num_computed_tokens - self.windows[name] + 1:
                    assert torch.equal(page, values), f"{name} has the wrong page at {position}"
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
