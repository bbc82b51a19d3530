"""What the bytes of a block hold. A worker is given only bytes, so this reads vLLM's plan of the cache."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from longshore.integrations.vllm._engine.jobs import Cache
from longshore.integrations.vllm._engine.misfit import assuming, expect

# The `--kv-cache-dtype`s that have values which a code can take, each with the widest type of those.
WIDEST_TYPES = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
    "fp8_ds_mla": "bfloat16",
}


class Field(NamedTuple):
    values: int
    type: str

    @property
    def value_bytes(self) -> int:
        return 2 if self.type in ("bfloat16", "float16") else 1

    @property
    def bytes(self) -> int:
        return self.values * self.value_bytes


class Content(NamedTuple):
    description: str
    # Of one token in one head. With none, every bit must come back.
    fields: tuple[Field, ...] = ()
    # All of it, whatever it means. A code that loses nothing needs to know no more.
    is_bfloat16: bool = False


class Run(NamedTuple):
    """Bytes that one layer has in each row of one of the tensors that a worker is given."""

    layer: str
    group: int
    tensor: int
    start: int
    end: int
    content: Content


class Stage(NamedTuple):
    """The cache that each worker of a pipeline stage has."""

    runs: list[Run]
    row_bytes: list[int]
    # As in a `Cache`.
    reaches: list[dict[int, int]]


# A latent, its four scales, and a rotary part that one back end leaves out if the model has none.
_DS_MLA_LATENT = (Field(512, "float8_e4m3fn"), Field(16, "bytes"))
_DS_MLA_ROWS = {528: _DS_MLA_LATENT, 656: (*_DS_MLA_LATENT, Field(64, "bfloat16"))}


def fp8_types(worker: Any) -> dict[str, str]:
    """Runs in a worker. The plan says only "uint8", and the type follows the layer, its back end and the GPU."""
    with assuming("a worker has its attention layers, and the platform names its fp8"):
        from vllm.platforms import current_platform

        native, types = str(current_platform.fp8_dtype()).removeprefix("torch."), {}
        for name, layer in worker.vllm_config.compilation_config.static_forward_context.items():
            dtype = getattr(layer, "kv_cache_dtype", None)
            if dtype in ("fp8", "fp8_e4m3", "fp8_ds_mla"):
                types[name] = native
            # Other back ends accept this name and yet write the platform's type.
            elif dtype == "fp8_e5m2" and layer.get_attn_backend().get_name() == "FLASHINFER":
                types[name] = "float8_e5m2"
    return types


def _content(spec: Any, fp8_type: str | None) -> Content:
    dtypes = getattr(spec, "dtypes", None) or [getattr(spec, "dtype", None)]
    return _meaning(spec, fp8_type)._replace(is_bfloat16=set(map(str, dtypes)) == {"torch.bfloat16"})


def _meaning(spec: Any, fp8_type: str | None) -> Content:
    from vllm.v1 import kv_cache_interface as kinds

    if not isinstance(spec, kinds.AttentionSpec):
        return Content("recurrent state")
    # Indexers, hidden states and convolutions borrow attention's specs, with no values and no name of a dtype.
    mla_dtype = getattr(spec, "cache_dtype_str", None)
    if not spec.head_size_v and not mla_dtype:
        return Content("an indexer's keys or other state")
    if getattr(spec, "model_version", None):
        return Content(f"a layout of {spec.model_version}'s own")

    row = spec.state_content_size_bytes
    if mla_dtype == "fp8_ds_mla" and fp8_type == "float8_e4m3fn" and row in _DS_MLA_ROWS:
        return Content("fp8_ds_mla latents", _DS_MLA_ROWS[row])
    mode, dtype = spec.kv_quant_mode.name, str(spec.dtype).removeprefix("torch.")
    if mode not in ("NONE", "FP8_PER_TENSOR"):
        return Content(f"values quantised as {mode.lower()}")
    # Some of ROCm's interleave a block's tokens within a head.
    if spec.state_content_bytes is not None or spec.num_head_slots is not None:
        return Content("a layout of the attention back end's own")
    value_type = dtype if mode == "NONE" else fp8_type or "fp8 of an uncertain type"
    if not value_type.startswith(("bfloat16", "float16", "float8_")):
        return Content(value_type)
    fields = tuple(Field(width, value_type) for width in (spec.head_size, spec.head_size_v) if width)
    expect(sum(field.bytes for field in fields), row)
    return Content(f"{value_type} {'latents' if mla_dtype else 'keys and values'}", fields)


def _specs(group: Any) -> dict[str, Any]:
    """Until 0.34 a group has one spec, which may hold one for each layer."""
    own = getattr(getattr(group, "kv_cache_spec", group), "kv_cache_specs", None)
    return {name: own[name] if own else group.kv_cache_spec for name in group.layer_names}


def _places(plan: Any, name: str, spec: Any) -> Iterator[tuple[int, int, int, int]]:
    """Each contiguous part of a layer's first block: its offset, its bytes without and with padding, and its stride."""
    import torch
    from vllm.v1.kv_cache_interface import create_kv_cache_views
    from vllm.v1.kv_cache_layout import KVCacheLayout

    (tensor,) = (tensor for tensor in plan.kv_cache_tensors if name in tensor.layers)
    layout, memory = KVCacheLayout[plan.kv_cache_layout], torch.empty(tensor.size, dtype=torch.int8, device="meta")
    view = create_kv_cache_views(memory, spec, plan.num_blocks, layout, tensor)[tensor.layers.index(name)]
    parts, item = 1 if layout.is_block_compact else view.shape[1], view.element_size()
    for part in range(parts):
        offset, used = view.storage_offset() + part * view.stride(1), view.shape[1:].numel() // parts
        yield offset * item, used * item, spec.page_size_bytes // parts, view.stride(0) * item


def read_stage(plan: Any, fp8_types: Mapping[str, str]) -> Stage:
    """From a worker's `KVCacheConfig`."""
    with assuming("a KVCacheConfig tells where each layer's pages lie, and what they hold"):
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import get_offloading_group_ids

        groups = [_specs(plan.kv_cache_groups[n]) for n in get_offloading_group_ids(plan)]
        parts = [
            (name, group, _content(spec, fp8_types.get(name)), *place)
            for group, specs in enumerate(groups)
            for name, spec in specs.items()
            for place in _places(plan, name, spec)
        ]

    # Where a block holds several layers' pages, a worker is given all of it as one row.
    if whole := next((stride for *_, padded, stride in parts if padded != stride), None):
        runs = [Run(name, group, 0, start, start + used, content) for name, group, content, start, used, *_ in parts]
        return Stage(runs, [whole], [{0: whole} for _ in groups])
    stage, tensors = Stage([], [], [{} for _ in groups]), dict[int, int]()
    for name, group, content, offset, used, padded, _ in parts:
        if (tensor := tensors.setdefault(offset, len(tensors))) == len(stage.row_bytes):
            stage.row_bytes.append(padded)
        stage.runs.append(Run(name, group, tensor, 0, used, content))
        stage.reaches[group][tensor] = used
    return stage


def own_stage(stages: list[Stage], config: Any, cache: Cache) -> int:
    """The number of the stage of the worker with this `OffloadingConfig`. Its cache must be as planned."""
    with assuming("a worker's cache is as its KVCacheConfig says"):
        names = {name for group in config.groups for name in group.layer_names}
        (own,) = (n for n, stage in enumerate(stages) if stage.runs[0].layer in names)
        expect([tensor.shape[1] for tensor in cache.tensors], stages[own].row_bytes)
        expect(cache.reaches, stages[own].reaches)
    return own


def probe_pages() -> None:
    """Reads a plan of two layers whose heads alternate within a block."""
    with assuming("a page is heads of tokens, each a key and a value, where its KVCacheTensor says"):
        from types import SimpleNamespace

        import torch
        from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheTensor

        spec = AttentionSpec(block_size=4, num_kv_heads=2, head_size=32, head_size_v=16, dtype=torch.float16)
        expect(_content(spec, None).fields, (Field(32, "float16"), Field(16, "float16")))
        tensor = KVCacheTensor(size=3 * 1536, layers=["first", "second"], layer_stride=384, block_stride=1536)
        plan = SimpleNamespace(kv_cache_tensors=[tensor], kv_cache_layout="BHLNC", num_blocks=3)
        expect(list(_places(plan, "second", spec)), [(384, 384, 384, 1536), (1152, 384, 384, 1536)])
