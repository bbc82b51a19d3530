"""Packed and coded pools beside a plain one and the link, in turns, in one run, on the bf16 cases.

    python benches/kv_sample.py dist/kv-sample.pt
    python benches/kv_codes.py dist/kv-sample.pt

Each buffer is filled with copies of one of the sample's. Rates count the bytes delivered.
"""

import argparse
from typing import Any

import torch
from kv_cases import BULK_TOKENS, CASES, POOL_TOKENS, Case
from kv_models import Model
from kv_timing import Link, Work, in_turns
from report import Tables

from longshore import kv

BF16_CASES = {case.name: case for case in CASES if case.dtype == "bf16"}
FILL_TOKENS = 256
# The most that each may lose, as the length of the error over that of the values.
WORST_ERRORS = {"packed": 0.0, "exact": 0.0, "lossy8": 0.008, "lossy5": 0.06, "lossy4": 0.11}


class Contest:
    """Pools over the same cache and the same indices."""

    def __init__(self, case: Case, codes: list[str], layout: Any, is_scattered: bool) -> None:
        shape = (case.layers, case.buffers_per_layer, POOL_TOKENS, case.row_bytes // 2)
        self.cache = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        layers = [tuple(layer) for layer in self.cache]
        options: dict[str, Any] = {code: {"packed": True} if code == "packed" else {"codec": code} for code in codes}
        self.pools = {
            name: kv.HostPool(layers, POOL_TOKENS, case.page_tokens, layout, **own)
            for name, own in {"plain": {}, **options}.items()
        }
        pick = case.random_pages if is_scattered else case.as_in_a_server
        source, self.host, target = (torch.from_numpy(pick(BULK_TOKENS, seed)) for seed in (3, 2, 1))
        self.source, self.target = source.cuda(), target.cuda()

    def fill(self, sample: torch.Tensor | None) -> None:
        """With copies of `sample`, or else with random bits."""
        for n, layer in enumerate(self.cache):
            for half, buffer in enumerate(layer):
                if sample is None:
                    buffer.view(torch.uint8).random_()
                else:
                    values = sample[n % len(sample), half]
                    buffer.view(-1).copy_(values.repeat(buffer.numel() // len(values) + 1)[: buffer.numel()])

    def saves(self, names: list[str]) -> dict[str, Work]:
        return {name: lambda pool=self.pools[name]: pool.save(self.source, self.host) for name in names}

    def loads(self, names: list[str]) -> dict[str, Work]:
        return {name: lambda pool=self.pools[name]: pool.load(self.target, self.host) for name in names}

    def check(self, code: str) -> str:
        """The rows come back as the code promises. Returns its ratios in memory and on the link, and its error."""
        pool, rows = self.pools[code], self.cache[:, :, self.source]
        # A server's pool is full, and an exact one's reserve may have grown by then.
        for slots in torch.arange(POOL_TOKENS).split(FILL_TOKENS):
            pool.save(slots, slots)
        saved = pool.save(self.source, self.host)
        self.cache[:, :, self.target] = 0
        pool.load(self.target, self.host)
        found = self.cache[:, :, self.target]
        is_same = torch.equal(found.view(torch.int16), rows.view(torch.int16))
        error = 0.0 if is_same else float((found - rows).float().norm() / rows.float().norm())
        if not (is_same or error < WORST_ERRORS[code]):
            raise SystemExit(f"the {code} pool brought back wrong rows")
        # So that the next code meets values that no other has touched.
        self.cache[:, :, self.source] = rows
        return f"{self.pools['plain'].nbytes / pool.nbytes:.2f}, {saved.bytes / saved.link_bytes:.2f}, {error:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sample")
    parser.add_argument("--case", action="append", choices=BF16_CASES, help="run only this case")
    parser.add_argument("--code", action="append", choices=WORST_ERRORS, help="run only this code")
    parser.add_argument("--model", action="append", choices=Model.NAMES, help="default: decode and layers")
    parser.add_argument("--layout", default="page_major", help="of the plain and the packed pool")
    parser.add_argument("--scattered", action="store_true", help="one-token pages lie at random, not in runs")
    options = parser.parse_args()
    sample, link, tables, codes = torch.load(options.sample).cuda(), Link(), Tables(), options.code or [*WORST_ERRORS]
    models = Model.named(options.model or ["decode", "layers"])

    for case in map(BF16_CASES.__getitem__, options.case or BF16_CASES):
        contest = Contest(case, codes, options.layout, options.scattered)
        size = BULK_TOKENS * case.token_bytes
        lossless = [code for code in codes if not WORST_ERRORS[code]]
        for data, values, own in [("real KV", sample, codes)] + [("random bits", None, lossless)] * bool(lossless):
            contest.fill(values)
            checks = {code: contest.check(code) for code in own}
            tables[f"Ratio in memory, ratio on the link, and error, {data}"][case.name] = checks
            saves, loads = contest.saves(["plain", *own]), contest.loads(["plain", *own])
            for what, copy, works in (("Save", link.outward, saves), ("Load", link.inward, loads)):
                seconds = in_turns({"link": copy, **works}, 7)
                rate = Link.BYTES / seconds.pop("link")
                shares = {name: f"{size / taken / rate:.2f}" for name, taken in seconds.items()}
                tables[f"{what}, {data}: share of the link"][case.name] = {"link": f"{rate / 1e9:.1f}", **shares}
                for phase, model in models.items() if values is not None else ():
                    rate, results = model.beside_each(copy, works, size, 3)
                    tables[f"{what} beside {phase}: share of the link, slow-down, ms lost a GB"][case.name] = {
                        name: f"{share:.2f}, {slowdown:.3f}, {(1 - 1 / slowdown) * 1e12 / (share * rate):.1f}"
                        for name, (share, slowdown) in results.items()
                    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. The link is in GB/s.", tables, sep="\n")


if __name__ == "__main__":
    main()
