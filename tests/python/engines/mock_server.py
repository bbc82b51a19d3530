"""Speaks as much of SGLang's and vLLM's HTTP as the server benchmark uses, over two caches of whole blocks.

A block's value follows from the tokens so far, and the answer from the values. With `--damage`, the host changes them.
A file tier keeps each block in a file, and `--damage-disk` changes those.
"""

import argparse
import collections
import json
import os
from pathlib import Path

from aiohttp import web

BLOCK = 16

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("port", "max-total-tokens", "hicache-ratio", "kv-cache-memory-bytes"):
    parser.add_argument(f"--{flag}", type=int, default=0)
parser.add_argument("--kv-transfer-config", type=json.loads, default={"kv_connector_extra_config": {}})
parser.add_argument("--damage", action="store_true")
parser.add_argument("--damage-disk", action="store_true")
parser.add_argument("--forget-disk", action="store_true")
parser.add_argument("--hicache-storage-backend")
parser.add_argument("--plug-in-is-off", action="store_true")
options = parser.parse_known_args()[0]
extra = options.kv_transfer_config["kv_connector_extra_config"]

# Under vLLM, a token is 128 bytes.
gpu_tokens = options.max_total_tokens + options.kv_cache_memory_bytes // 128
host_tokens = options.hicache_ratio * gpu_tokens + extra.get("cpu_bytes_to_use", 0) // 128
block_bytes, disk = BLOCK * 128, None
if (extra.get("codec") or os.environ.get("LONGSHORE_SGLANG_CODEC")) == "lossy4":
    host_tokens, block_bytes, options.damage = 3.7 * host_tokens, block_bytes // 4, True
if options.hicache_storage_backend == "file":
    disk = Path(os.environ["SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR"])
elif "secondary_tiers" in extra and "spec_name" in extra:
    disk = Path(extra["secondary_tiers"][0]["root_dir"])
on_disk = {int(file.stem) for file in disk.iterdir()} if disk and not options.forget_disk else set()
gpu, host, counts = collections.OrderedDict(), collections.OrderedDict(), collections.Counter()


def keep(cache, tokens, blocks):
    """A prompt's later blocks go first, as in both engines."""
    for key, value in reversed(blocks):
        cache[key] = value
        cache.move_to_end(key)
    while len(cache) * BLOCK > tokens:
        cache.popitem(last=False)


def answer(prompt):
    """A number that depends on every block, and the tokens that were found anywhere, on the host, and on disk."""
    key, blocks, cached, from_host, from_disk = 0, [], 0, 0, 0
    for start in range(0, len(prompt) - BLOCK, BLOCK):
        key = hash((key, *prompt[start : start + BLOCK]))
        is_hit = cached == start and (key in gpu or key in host or key in on_disk)
        is_loaded = is_hit and key not in gpu
        cached, from_host = cached + BLOCK * is_hit, from_host + BLOCK * is_loaded
        is_read = is_loaded and key not in host
        from_disk += BLOCK * is_read
        blocks.append((key, key + (is_loaded and options.damage) + (is_read and options.damage_disk)))
        if disk and not is_hit:
            (disk / f"{key}.bin").write_bytes(bytes(block_bytes))
    keep(gpu, gpu_tokens, blocks)
    keep(host, host_tokens, blocks)
    counts.update(loaded=from_host, read=from_disk, saved=len(prompt) - cached)
    return hash(tuple(blocks)) % 9973, cached, from_host, from_disk


def stream(chunks):
    return web.Response(text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n")


async def generate(request):
    body = await request.json()
    value, cached, from_host, from_disk = answer(body["input_ids"])
    facts = {"cached_tokens": cached, "cached_tokens_details": {"host": from_host - from_disk, "storage": from_disk}}
    facts["output_top_logprobs"] = body.get("return_logprob") and [[[-value, 7, None]]]
    return stream([{"output_ids": [7], "meta_info": facts}] * body["sampling_params"]["max_new_tokens"])


async def completions(request):
    body = await request.json()
    value, cached, *_ = answer(body["prompt"])
    choice = {"token_ids": [7], "logprobs": body.get("logprobs") and {"top_logprobs": [{"token_id:7": -value}]}}
    usage = {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": cached}}}
    return stream([{"choices": [choice]}] * body["max_tokens"] + [usage])


async def metrics(_):
    """Loads go at 4 GB/s, and saves at 2."""
    loaded, saved = counts["loaded"], counts["saved"]
    values = {
        "vllm:external_prefix_cache_hits_total": loaded,
        **dict.fromkeys(["sglang:load_back_bytes_total", "vllm:kv_offload_load_bytes_total"], 4e9 * loaded),
        **dict.fromkeys(["sglang:load_back_duration_seconds_sum", "vllm:kv_offload_load_time_total"], loaded),
        **dict.fromkeys(["sglang:hicache_backup_bytes_total", "vllm:kv_offload_store_bytes_total"], 2e9 * saved),
        **dict.fromkeys(["sglang:hicache_backup_duration_seconds_sum", "vllm:kv_offload_store_time_total"], saved),
    }
    lines = [f'{name}{{rank="0"}} {value}\n' for name, value in values.items()]
    for source, tokens in (("disk", counts["read"]), ("host", loaded - counts["read"])):
        lines.append(f'vllm:prompt_tokens_cached_by_source_total{{source="{source}"}} {tokens}\n')
    return web.Response(text="".join(lines))


if (os.environ.get("LONGSHORE_SGLANG") == "1" or "spec_module_path" in extra) and not options.plug_in_is_off:
    print("Longshore carries the mock's pool", flush=True)
app = web.Application()
app.add_routes([web.post("/generate", generate), web.post("/v1/completions", completions)])
app.add_routes([web.get("/metrics", metrics), web.get("/health", metrics)])
web.run_app(app, host="127.0.0.1", port=options.port)
