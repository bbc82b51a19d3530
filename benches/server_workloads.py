"""What the servers are asked. Every server gets the same tokens."""

import asyncio
import math
import random
import time
from collections.abc import Iterable
from typing import NamedTuple

from server_engines import Reply, Server

CLIENTS = 6
QUESTION_TOKENS = 64
CHAT_PARTS = 3
"""The servers take turns at these, since the link drifts by a tenth within seconds."""


def text(count: int, *name: object) -> list[int]:
    """Ids that any vocabulary has."""
    return random.Random(repr(name)).choices(range(100, 10_000), k=count)


async def evict(server: Server) -> None:
    """Fills the GPU's cache with other prompts. They are always the same, so the host pool holds them only once."""
    for n in range(6):
        await server.generate(text(server.sizes.gpu_tokens // 5, "filler", n), 1)


async def compare_logprobs(server: Server, lengths: Iterable[int]) -> dict[str, str]:
    """A hit on the host leaves the same work as a hit on the GPU, so their logprobs must be equal in every bit."""
    prompts, on_gpu = {length: text(length + 1, "compared", length) for length in lengths}, {}
    for length, prompt in prompts.items():
        # With another last token, or SGLang would later keep this pass's KV in place of what the hit computes.
        await server.generate([*prompt[:-1], 99], 1)
        on_gpu[length] = await server.generate_alone(prompt, 16, with_logprobs=True)
    await evict(server)

    verdicts = {}
    for length, prompt in prompts.items():
        reply, expected = await server.generate_alone(prompt, 16, with_logprobs=True), on_gpu[length]
        other = await server.generate(text(16, "other") + prompt[16:], 16, with_logprobs=True)
        if not reply.host_tokens:
            verdict = "no host hit"
        elif other.logprobs == expected.logprobs:
            verdict = "the prefix makes no difference"
        elif (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs):
            verdict = "equal"
        else:
            verdict = "different, as the code is lossy" if server.mode.startswith("lossy") else "DIFFERENT"
        verdicts[str(length)] = verdict
    return verdicts


async def first_tokens(server: Server, lengths: Iterable[int], turn: int) -> dict[int, tuple[Reply, Reply]]:
    """Two new questions after each prefix: the first when that is not on the GPU, and the second when it is."""

    async def ask(length: int, number: int) -> Reply:
        return await server.generate_alone(text(length, "prefix", length) + text(QUESTION_TOKENS, turn, number), 1)

    await evict(server)
    return {length: (await ask(length, 0), await ask(length, 1)) for length in lengths}


class Chat(NamedTuple):
    tokens_per_second: float
    hits: float
    """The share of the contexts that was not computed again."""
    rates: list[float]
    """Bytes a second of loads and of saves; 0 if there were none."""


async def chat(group: list[Server], fill: float, context: int, visits: int) -> dict[Server, Chat]:
    """Chats that make `fill` times the host pool are each started, and then come back in random order."""

    async def play(server: Server, name: str, visits: Iterable[tuple[int, int]]) -> list[Reply]:
        waiting, replies = iter(visits), []

        async def client() -> None:
            for n, chat in waiting:
                prompt = text(context, "chat", fill, chat) + text(QUESTION_TOKENS, name, n)
                # Answers differ in length, so that the clients do not march in step.
                replies.append(await server.generate(prompt, 16 + 7 * n % 33))

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return replies

    sizes = group[0].sizes
    chats = range(math.ceil(fill * sizes.gpu_tokens * sizes.host_ratio / context))
    returns = list(enumerate(random.Random(fill).choices(chats, k=visits)))
    for server in group:
        await play(server, "start", enumerate(chats))
    before = {server: await server.metrics() for server in group}
    replies, seconds = {server: [] for server in group}, dict.fromkeys(group, 0.0)
    for part in range(CHAT_PARTS):
        for server in group:
            start, own = time.perf_counter(), returns[visits * part // CHAT_PARTS : visits * (part + 1) // CHAT_PARTS]
            replies[server] += await play(server, "return", own)
            seconds[server] += time.perf_counter() - start

    async def result(server: Server) -> Chat:
        counted = await server.metrics() - before[server]
        return Chat(
            sum(len(reply.tokens) for reply in replies[server]) / seconds[server],
            sum(min(reply.cached_tokens, context) for reply in replies[server]) / (visits * context),
            [counted[took] and counted[size] / counted[took] for size, took in server.TRANSFERS],
        )

    return {server: await result(server) for server in group}
