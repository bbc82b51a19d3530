"""A server is stopped, and started again on the folder of its file tier."""

import argparse
import asyncio
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from report import Tables
from server_engines import Reply, Server
from server_workloads import evict, text

LOGPROBS, FIRST_TOKEN, DISK = TITLES = (
    "Logprobs after a restart against a host hit before it, by the prefix's length",
    "First token in ms, when the prefix is new / on disk after a restart (that one's share of disk hits)",
    "On disk, for the prefixes",
)


async def settled_bytes(folder: Path, seconds: float) -> int:
    """Of its pages, once it has not grown for so long. Both engines write in the background."""
    last = None
    while (size := sum(file.stat().st_size for file in folder.rglob("*.bin"))) != last:
        last = size
        await asyncio.sleep(seconds)
    return size


async def ask(server: Server, prompt: list[int]) -> Reply:
    return await server.generate_alone(prompt, 16, with_logprobs=True)


async def measure(serving: Callable[[Path, str], Any], options: argparse.Namespace, tables: Tables) -> None:
    """A hit on disk brings the bytes that a hit on the host did, so the logprobs must be equal under any code."""
    parent, lengths = options.restart, options.prefix
    prompts = {length: text(length + 1, "stored", length) for length in lengths}
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent.resolve()) as folder:
        async with serving(Path(folder), "-first") as (server,):
            await server.generate(text(8, "warming"), 1)
            before = await settled_bytes(Path(folder), options.settle)
            # With another last token, or SGLang would later keep this pass's KV in place of what the hit computes.
            new = {length: await server.generate([*prompt[:-1], 99], 1) for length, prompt in prompts.items()}
            await server.generate(text(8, "flushing"), 1)
            size = await settled_bytes(Path(folder), options.settle) - before
            tables[DISK][server.mode] |= {"MB": f"{size / 1e6:.1f}", "bytes a token": f"{size / sum(lengths):.0f}"}
            await evict(server)
            on_host = {length: await ask(server, prompt) for length, prompt in prompts.items()}
            others = {length: await ask(server, text(16, "other") + own[16:]) for length, own in prompts.items()}
            await settled_bytes(Path(folder), options.settle)

        async with serving(Path(folder), "-restarted") as (server,):
            await server.generate(text(8, "warming"), 1)
            for length, prompt in prompts.items():
                reply, expected = await ask(server, prompt), on_host[length]
                tables[LOGPROBS][server.mode][str(length)] = verdict(reply, expected, others[length])
                cell = f"{1e3 * new[length].first_token:.0f} / {1e3 * reply.first_token:.0f}"
                tables[FIRST_TOKEN][server.mode][str(length)] = f"{cell} ({reply.disk_tokens / length:.2f})"


def verdict(reply: Reply, expected: Reply, other: Reply) -> str:
    if not reply.disk_tokens:
        return "no disk hit"
    if expected.host_tokens + expected.disk_tokens < expected.cached_tokens:
        return "the GPU still had some of it"
    if reply.cached_tokens != expected.cached_tokens:
        return f"hits of {reply.cached_tokens} and {expected.cached_tokens} tokens"
    if other.logprobs == expected.logprobs:
        return "the prefix makes no difference"
    return "equal" if (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs) else "DIFFERENT"
