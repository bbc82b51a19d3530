"""KV transfer on a GPU: Longshore, SGLang's kernels and the link, in turns, in one run.

    benches/peers/get-sglang dist/sglang
    python benches/kv.py --sglang dist/sglang

Indices lie as in SGLang: on the GPU, except a save's host indices. Without --sglang the peer is left out.
"""

import argparse
import statistics
from pathlib import Path

import kv_chart
import torch
from kv_cases import BULK_TOKENS, CASES, POOL_TOKENS, Case
from kv_timing import Link, Model, Tables, Work, event, in_turns, wall_seconds
from peers import sglang

from longshore import kv

SMALL_TOKENS = 64


class Bench:
    def __init__(self, peer_folder: Path | None) -> None:
        most = max(case.token_bytes for case in CASES) * POOL_TOKENS
        self.memory = torch.randint(0, 256, (most,), dtype=torch.uint8, device="cuda")
        self.pinned = torch.empty(most, dtype=torch.uint8, pin_memory=True).copy_(self.memory)
        self.link = Link()
        self.kernels = peer_folder and sglang.Kernels(peer_folder, {case.row_bytes for case in CASES})
        self.models = Model.decode_and_prefill()
        self.tables, self.shares = Tables(), Tables()

    def run(self, case: Case, layout: str) -> None:
        with Contest(self, case, layout) as contest:
            contest.check()
            loads, saves = contest.loads(BULK_TOKENS), contest.saves()
            link = self.rates(f"Bulk load, {layout}", case, self.link.inward, loads)
            self.rates(f"Bulk save, {layout}", case, self.link.outward, saves)
            if layout == "layer_first":
                return
            self.tables["Bulk load, page_first"][case.name]["first layer"] = f"{contest.first_layer_share():.3f}"

            wire = SMALL_TOKENS * case.token_bytes / link
            small = in_turns(contest.loads(SMALL_TOKENS), 31, wall_seconds)
            beyond = {name: f"+{(seconds - wire) * 1e6:.0f}" for name, seconds in small.items()}
            self.tables["Load of 64 tokens, microseconds"][case.name] = {"wire": f"{wire * 1e6:.0f}", **beyond}

            for what, transfers in (("load", loads), ("save", saves)):
                self.tables[f"Slow-down beside a {what}"][case.name] = {
                    f"{phase}: {name}": f"{slowdown:.3f}"
                    for phase, model in self.models.items()
                    for name, slowdown in model.slowdowns(transfers, 3).items()
                }

    def rates(self, table: str, case: Case, link: Work, rivals: dict[str, Work]) -> float:
        """Notes each rival's rate and its share of the link's, which is returned."""
        seconds = in_turns({"link": link, **rivals}, 11)
        link_rate = Link.BYTES / seconds.pop("link")
        rates = {name: BULK_TOKENS * case.token_bytes / time for name, time in seconds.items()}
        cells = {name: f"{rate / 1e9:.1f} ({rate / link_rate:.3f})" for name, rate in rates.items()}
        self.tables[table][case.name] = {"link GB/s": f"{link_rate / 1e9:.1f}", **cells}
        self.shares[table][case.name] = {name: rate / link_rate for name, rate in rates.items()}
        return link_rate


class Contest:
    """One case in one layout: our pools and the peer's, over the same cache and the same indices."""

    def __init__(self, bench: Bench, case: Case, layout: str) -> None:
        self.case = case
        shape = (case.buffers_per_layer, case.layers, POOL_TOKENS, case.row_bytes)
        self.cache = bench.memory[: case.token_bytes * POOL_TOKENS].view(shape)
        # Each buffer has a storage of its own, as in an engine; the pool checks every one on each call.
        layers = [tuple(map(torch.from_dlpack, layer)) for layer in self.cache.unbind(1)]
        self.pool = kv.HostPool(layers, POOL_TOKENS, case.page_tokens, layout)
        self.peer = bench.kernels and sglang.Pool(bench.kernels, self.cache, bench.pinned, layout, case.page_tokens)

    def __enter__(self) -> "Contest":
        return self

    def __exit__(self, *exception: object) -> None:
        self.pool.close()

    def slots(self, tokens: int, seed: int) -> torch.Tensor:
        return torch.from_numpy(self.case.random_pages(tokens, seed))

    def loads(self, tokens: int) -> dict[str, Work]:
        device, host = self.slots(tokens, 1).cuda(), self.slots(tokens, 2).cuda()
        rivals: dict[str, Work] = {"Longshore": lambda: self.pool.load(device, host)}
        return rivals | ({"SGLang": self.peer.loader(device, host)} if self.peer else {})

    def saves(self) -> dict[str, Work]:
        device, host = self.slots(BULK_TOKENS, 3).cuda(), self.slots(BULK_TOKENS, 2)
        rivals: dict[str, Work] = {"Longshore": lambda: self.pool.save(device, host)}
        return rivals | ({"SGLang": self.peer.saver(device, host)} if self.peer else {})

    def check(self) -> None:
        """Every rival's save and load bring every byte back."""
        source, target = self.slots(BULK_TOKENS, 3).cuda(), self.slots(BULK_TOKENS, 1).cuda()
        saves = self.saves()
        for name, load in self.loads(BULK_TOKENS).items():
            rows = self.cache.random_()[:, :, source]
            saves[name]()
            load()
            if not torch.equal(self.cache[:, :, target], rows):
                raise SystemExit(f"{self.case.name}: {name} brought back wrong bytes")

    def first_layer_share(self) -> float:
        """When a model on another stream may start, as a share of the whole load."""
        device, host = self.slots(BULK_TOKENS, 1).cuda(), self.slots(BULK_TOKENS, 2).cuda()
        side, shares = torch.cuda.Stream(), []
        for _ in range(7):
            torch.cuda.synchronize()
            start = event()
            transfer = self.pool.load(device, host, stream=side)
            transfer.wait_layer(0)
            first = event()
            transfer.wait_layer(self.case.layers - 1)
            last = event()
            last.synchronize()
            shares.append(start.elapsed_time(first) / start.elapsed_time(last))
        return statistics.median(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sglang", type=Path, metavar="FOLDER", help="where get-sglang put SGLang's sources")
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES], help="run only this case")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the page_first rates")
    arguments = parser.parse_args()

    bench = Bench(arguments.sglang)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Rates are GB/s (share of the link).")
    for layout in ("page_first", "layer_first"):
        for case in CASES:
            if not arguments.case or case.name in arguments.case:
                bench.run(case, layout)
    print(bench.tables)
    if arguments.chart:
        kv_chart.draw({title: rows for title, rows in bench.shares.items() if "page_first" in title}, arguments.chart)


if __name__ == "__main__":
    main()
