"""Whole servers on one GPU: no offloading, the engine's own and Longshore's, given the same requests.

    python benches/server.py vllm path/to/model --chart throughput.svg
    python benches/server.py vllm path/to/model --mode own --mode lossy4 --fill 3
    python benches/server.py sglang path/to/model --mode own --mode page_major -- --page-size 64
    python benches/server.py sglang path/to/model --restart folder --mode own --mode lossy4 -- --page-size 64

It needs an ordinary install of the engine, with Longshore in it. Arguments after `--` go to every server.
Requests are random token ids, and servers listen on 127.0.0.1 alone.
"""

import argparse
import asyncio
import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp
import server_restart
import server_workloads as workloads
from report import Tables
from server_engines import ENGINES, Server, Sizes

LOGPROBS, FIRST_TOKEN, THROUGHPUT, RATES = TITLES = (
    "Logprobs after a host hit against a GPU hit, by the prefix's length",
    "First token in ms, when the prefix is new / evicted / on the GPU (the evicted one's share of host hits)",
    "Chat in tokens a second (share of hits), by the chats' size over a plain host pool's",
    "Its loads / saves in GB/s, by the engine's metrics",
)
LABELS = {"none": "no offloading", "own": "the engine's own offloading", "longshore": "Longshore, plain"}


def bytes_per_token(model: Path) -> int:
    command = [sys.executable, "-m", "longshore", "bench", "kv", "--device=cpu", "--tokens=1", "--json"]
    done = subprocess.run([*command, f"--model={model}"], stdout=subprocess.PIPE)
    if done.returncode:
        raise SystemExit("Give --token-bytes instead.")
    return round(json.loads(done.stdout)["results"][0]["bytes_per_token"])


async def measure(group: list[Server], options: argparse.Namespace, tables: Tables, curves: dict) -> None:
    """The servers of a group take turns at each workload, because the card's clock and the link both drift."""
    lengths, offloading = options.prefix, [server for server in group if server.mode != "none"]
    for server in offloading:
        verdicts = await workloads.compare_logprobs(server, lengths[:3])
        tables[LOGPROBS][server.mode] |= verdicts

    rounds = {server: [] for server in group}
    for turn in range(options.rounds + 1):
        for server in group:
            rounds[server].append(await workloads.first_tokens(server, lengths, turn))
    for server, (first, *later) in rounds.items():
        for length in lengths:
            parked, resident = zip(*(replies[length] for replies in later), strict=True)
            milliseconds = [1e3 * statistics.median(reply.first_token for reply in own) for own in (parked, resident)]
            cell = f"{1e3 * first[length][0].first_token:.0f} / {milliseconds[0]:.0f} / {milliseconds[1]:.0f}"
            hits = statistics.mean(reply.host_tokens for reply in parked) / length
            tables[FIRST_TOKEN][server.mode][str(length)] = f"{cell} ({hits:.2f})"

    for fill in options.fill or [0.5, 1, 1.5, 3]:
        for server, chat in (await workloads.chat(group, fill, options.context, options.visits)).items():
            curves.setdefault(server.mode, {})[fill] = chat.tokens_per_second
            tables[THROUGHPUT][server.mode][f"{fill:g}"] = f"{chat.tokens_per_second:.0f} ({chat.hits:.2f})"
            if server in offloading:
                rates = (f"{rate / 1e9:.1f}" if rate else "none" for rate in chat.rates)
                tables[RATES][server.mode][f"{fill:g}"] = " / ".join(rates)


def draw(curves: dict[str, dict[float, float]], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "font.size": 10})
    figure, axis = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for mode, curve in curves.items():
        axis.plot(*zip(*sorted(curve.items()), strict=True), marker="o", label=LABELS.get(mode, f"Longshore, {mode}"))
    axis.axvline(1, color="black", linestyle="--", linewidth=1)
    axis.set(xlabel="working set: the chats' size over a plain host pool's", ylabel="tokens a second", ylim=(0, None))
    axis.spines[["top", "right"]].set_visible(False)
    axis.legend(frameon=False, loc="lower right")
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("engine", choices=ENGINES)
    add("model", type=Path, help="a folder with the model's config.json and weights")
    modes = f"{', '.join(Server.MODES)} or a codec's name"
    add("--mode", action="append", help=f"run only this one: {modes}; by default the first three")
    add("--restart", type=Path, metavar="FOLDER", help="in place of all else, restart each server on a file tier there")
    add("--settle", type=float, default=2, metavar="SECONDS", help="with no new file, after which the tier is written")
    add("--gpu-tokens", type=int, default=40960, help="in the GPU's cache")
    add("--host-ratio", type=int, default=4, help="the host pool's size over that")
    add("--token-bytes", type=int, help="of the cache, for vLLM; by default read from config.json, in bf16")
    add("--prefix", type=int, action="append", metavar="TOKENS", help="time the first token after this many")
    add("--rounds", type=int, default=3, help="of each prefix")
    add("--fill", type=float, action="append", help="chat with this multiple of the host pool")
    add("--context", type=int, default=4096, help="a chat's tokens")
    add("--visits", type=int, default=150, help="chat turns to time")
    add("--together", action="store_true", help="start all servers at once, if they fit, and let them take turns")
    add("--chart", type=Path, metavar="FILE", help="draw chat throughput; needs matplotlib")
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:end])
    if options.mode and "page_major" in options.mode and options.engine == "vllm":
        parser.error("page_major is a setting under SGLang alone")
    if not all(mode.isidentifier() for mode in options.mode or []):
        parser.error(f"a mode is {modes}")
    if options.restart and (options.together or options.chart or "none" in (options.mode or [])):
        parser.error("--restart goes with none of --together, --chart and --mode none")
    options.prefix = options.prefix or [
        length for length in (256, 1024, 8192, 32768) if length < 0.9 * options.gpu_tokens
    ]
    return options, words[end + 1 :]


async def main() -> None:
    options, flags = arguments()
    token_bytes = (options.token_bytes or bytes_per_token(options.model)) if options.engine == "vllm" else 0
    sizes, curves = Sizes(options.gpu_tokens, options.host_ratio, token_bytes), {}
    tables = Tables(*(server_restart.TITLES if options.restart else TITLES))
    modes = options.mode or Server.MODES[bool(options.restart) : 3]
    logs = Path(tempfile.mkdtemp(prefix="longshore-servers-"))
    print(f"The servers' logs are in {logs}.", file=sys.stderr)

    @contextlib.asynccontextmanager
    async def serving(group: list[str], disk: Path | None = None, run: str = "") -> AsyncIterator[list[Server]]:
        async with contextlib.AsyncExitStack() as stack:
            # A server closes idle connections, perhaps just as a request is sent.
            connector = aiohttp.TCPConnector(force_close=True)
            http = await stack.enter_async_context(aiohttp.ClientSession(connector=connector, read_bufsize=1 << 22))
            servers = [ENGINES[options.engine](mode, sizes, http, logs / f"{mode}{run}.log", disk) for mode in group]
            for server in servers:
                stack.enter_context(server.running(options.model, flags))
            for server in servers:
                await server.wait_until_ready()
            yield servers

    try:
        for group in [modes] if options.together else [[mode] for mode in modes]:
            if options.restart:
                await server_restart.measure(functools.partial(serving, group), options, tables)
            else:
                async with serving(group) as servers:
                    await measure(servers, options, tables, curves)
    finally:
        # A server takes minutes, so what was measured before a failure is worth having.
        print(tables, flush=True)
    if options.chart:
        draw(curves, options.chart)


if __name__ == "__main__":
    asyncio.run(main())
