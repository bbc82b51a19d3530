"""Starting SGLang and vLLM as the manual says, and speaking to them."""

import abc
import asyncio
import collections
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from prometheus_client.parser import text_string_to_metric_families


class Sizes(NamedTuple):
    gpu_tokens: int
    host_ratio: int
    token_bytes: int


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    """Of each token's five likeliest, if they were asked for."""
    first_token: float = 0
    """Its seconds from the request."""
    cached_tokens: int = 0
    host_tokens: float = 0
    disk_tokens: float = 0


class Server(abc.ABC):
    MODES = ("none", "own", "longshore", "packed", "page_major")
    """Any other mode is the name of a codec, which the server judges."""
    TRANSFERS: tuple[tuple[str, str], ...]
    """The metrics of the bytes and the seconds of loads, and then of saves."""

    def __init__(self, mode: str, sizes: Sizes, http: aiohttp.ClientSession, log: Path, disk: Path | None) -> None:
        """`disk` is a folder for the engine's file tier, if it is to have one."""
        self.mode, self.sizes, self.disk, self._http, self._log = mode, sizes, disk, http, log
        self._is_ours, self._codec = mode not in ("none", "own"), None if mode in self.MODES else mode

    @abc.abstractmethod
    def command(self, model: Path) -> tuple[list[str], dict[str, str]]:
        """A module with its arguments, and environment variables."""

    @abc.abstractmethod
    def request(self, prompt: list[int], count: int, with_logprobs: bool) -> tuple[str, dict[str, Any]]:
        """A path, and what to post there."""

    @abc.abstractmethod
    def read(self, chunk: dict[str, Any], reply: Reply) -> None:
        """Adds one chunk of a streamed answer."""

    @contextlib.contextmanager
    def running(self, model: Path, flags: list[str]) -> Iterator[None]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url, (words, variables) = f"http://127.0.0.1:{port}", self.command(model.resolve())
        command = [sys.executable, "-m", *words, "--host", "127.0.0.1", "--port", str(port), *flags]
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
            )
        try:
            yield
        finally:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(15)
            # Its workers hold the GPU's memory, which the next server needs.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    async def wait_until_ready(self) -> None:
        while self._process.poll() is None:
            with contextlib.suppress(aiohttp.ClientError):
                async with self._http.get(f"{self._url}/health") as response:
                    if response.ok:
                        return self._check_who_carries()
            await asyncio.sleep(0.25)
        raise SystemExit(f"The server ended with status {self._process.returncode}; see {self._log}")

    def _check_who_carries(self) -> None:
        """A plug-in that does not fit leaves the work to the engine, whose figures must not pass for ours."""
        if self._is_ours and "Longshore carries" not in self._log.read_text(errors="replace"):
            raise SystemExit(f"Longshore carries nothing in this server; see {self._log}")

    async def generate(self, prompt: list[int], count: int, with_logprobs: bool = False) -> Reply:
        path, body = self.request(prompt, count, with_logprobs)
        reply, data, start = Reply(), aiohttp.JsonPayload(body), time.perf_counter()
        async with self._http.post(self._url + path, data=data) as response:
            if not response.ok:
                raise SystemExit(f"The server answered {response.status}: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    self.read(json.loads(line.removeprefix(b"data: ")), reply)
                    if reply.tokens and not reply.first_token:
                        reply.first_token = time.perf_counter() - start
        if len(reply.tokens) != count:
            raise SystemExit(f"The server gave {len(reply.tokens)} of {count} tokens; see {self._log}")
        return reply

    async def generate_alone(self, prompt: list[int], count: int, with_logprobs: bool = False) -> Reply:
        """With no other request under way, `host_tokens` and `disk_tokens` are known under every engine."""
        return await self.generate(prompt, count, with_logprobs)

    async def metrics(self) -> collections.Counter[str]:
        """Each summed over its labels; and for each `source`, as `name/source`."""
        async with self._http.get(f"{self._url}/metrics", raise_for_status=True) as response:
            families = text_string_to_metric_families(await response.text())
        totals: collections.Counter[str] = collections.Counter()
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name] += sample.value
            if source := sample.labels.get("source"):
                totals[f"{sample.name}/{source}"] += sample.value
        return totals


class SGLang(Server):
    TRANSFERS = (
        ("sglang:load_back_bytes_total", "sglang:load_back_duration_seconds_sum"),
        ("sglang:hicache_backup_bytes_total", "sglang:hicache_backup_duration_seconds_sum"),
    )

    def command(self, model: Path) -> tuple[list[str], dict[str, str]]:
        words = ["sglang.launch_server", "--model-path", str(model), "--max-total-tokens", str(self.sizes.gpu_tokens)]
        words += ["--enable-metrics", "--incremental-streaming-output"]
        if self.mode != "none":
            words += ["--enable-hierarchical-cache", "--hicache-ratio", str(self.sizes.host_ratio)]
        if self.disk:
            words += ["--hicache-storage-backend", "file", "--hicache-storage-prefetch-policy", "wait_complete"]
        return words, {
            "SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": str(self.disk or ""),
            "LONGSHORE_SGLANG_CODEC": self._codec or "",
            "LONGSHORE_SGLANG": str(int(self._is_ours)),
            "LONGSHORE_SGLANG_PACKED": str(int(self.mode == "packed")),
            "LONGSHORE_SGLANG_LAYOUT": "page_major" if self.mode == "page_major" else "sglang",
        }

    def request(self, prompt: list[int], count: int, with_logprobs: bool) -> tuple[str, dict[str, Any]]:
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "stream": True}
        return "/generate", body | ({"return_logprob": True, "top_logprobs_num": 5} if with_logprobs else {})

    def read(self, chunk: dict[str, Any], reply: Reply) -> None:
        facts = chunk["meta_info"]
        reply.tokens += chunk["output_ids"]
        reply.logprobs += facts.get("output_top_logprobs") or []
        reply.cached_tokens = facts["cached_tokens"]
        details = facts.get("cached_tokens_details") or {}
        reply.host_tokens, reply.disk_tokens = details.get("host", 0), details.get("storage", 0)


class VLLM(Server):
    TRANSFERS = (
        ("vllm:kv_offload_load_bytes_total", "vllm:kv_offload_load_time_total"),
        ("vllm:kv_offload_store_bytes_total", "vllm:kv_offload_store_time_total"),
    )
    HOST_HITS = "vllm:external_prefix_cache_hits_total"
    DISK_HITS = "vllm:prompt_tokens_cached_by_source_total/disk"

    def command(self, model: Path) -> tuple[list[str], dict[str, str]]:
        tokens, ratio, token_bytes = self.sizes
        words = ["vllm.entrypoints.cli.main", "serve", str(model), "--served-model-name", "model"]
        words += ["--kv-cache-memory-bytes", str(tokens * token_bytes), "--max-model-len", str(tokens * 9 // 10)]
        words += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
        extra: dict[str, Any] = {"cpu_bytes_to_use": ratio * tokens * token_bytes}
        if self.disk:
            extra["spec_name"] = "TieringOffloadingSpec"
            extra["secondary_tiers"] = [{"type": "fs", "root_dir": str(self.disk)}]
        if self._is_ours:
            extra |= {"spec_name": "LongshoreSpec", "spec_module_path": "longshore.integrations.vllm"}
            extra |= {"codec": self._codec} if self._codec else {"packed": self.mode == "packed"}
        if self.mode != "none":
            transfer = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
            words += ["--kv-transfer-config", json.dumps(transfer)]
        return words, {}

    def request(self, prompt: list[int], count: int, with_logprobs: bool) -> tuple[str, dict[str, Any]]:
        body = {"model": "model", "prompt": prompt, "temperature": 0, "max_tokens": count, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        return "/v1/completions", body | ({"logprobs": 5, "return_tokens_as_token_ids": True} if with_logprobs else {})

    def read(self, chunk: dict[str, Any], reply: Reply) -> None:
        for choice in chunk["choices"]:
            reply.tokens += choice["token_ids"] or []
            reply.logprobs += (choice.get("logprobs") or {}).get("top_logprobs", [])
        if details := (chunk.get("usage") or {}).get("prompt_tokens_details"):
            reply.cached_tokens = details["cached_tokens"]

    async def generate_alone(self, prompt: list[int], count: int, with_logprobs: bool = False) -> Reply:
        before = await self.metrics()
        reply = await self.generate(prompt, count, with_logprobs)
        counted = await self.metrics() - before
        reply.host_tokens, reply.disk_tokens = counted[self.HOST_HITS], counted[self.DISK_HITS]
        return reply


ENGINES = {"sglang": SGLang, "vllm": VLLM}
