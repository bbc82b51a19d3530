"""A packed pool beside a plain one and the link, in turns, in one run, on the bf16 cases.

    python benches/kv_sample.py dist/kv-sample.pt
    python benches/kv_packed.py dist/kv-sample.pt

Each buffer is filled with copies of one of the sample's. Rates count the bytes delivered.
"""

import sys

import torch
from kv_cases import BULK_TOKENS, CASES, POOL_TOKENS, Case
from kv_models import Model
from kv_timing import Link, Work, in_turns
from report import Tables

from longshore import kv

BF16_CASES = [case for case in CASES if case.dtype == "bf16"]


class Contest:
    """A packed and a plain pool over the same cache and the same indices."""

    def __init__(self, case: Case) -> None:
        shape = (case.layers, case.buffers_per_layer, POOL_TOKENS, case.row_bytes // 2)
        self.cache = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        layers = [tuple(layer) for layer in self.cache]
        self.pools = {
            name: kv.HostPool(layers, POOL_TOKENS, case.page_tokens, packed=name == "packed")
            for name in ("packed", "plain")
        }
        source, self.host, target = (torch.from_numpy(case.random_pages(BULK_TOKENS, seed)) for seed in (3, 2, 1))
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

    def saves(self) -> dict[str, Work]:
        return {name: lambda pool=pool: pool.save(self.source, self.host) for name, pool in self.pools.items()}

    def loads(self) -> dict[str, Work]:
        return {name: lambda pool=pool: pool.load(self.target, self.host) for name, pool in self.pools.items()}

    def check(self) -> float:
        """Every bit comes back from the packed pool. Returns the ratio that it reached."""
        bits = self.cache.view(torch.int16)
        rows = bits[:, :, self.source]
        saved = self.saves()["packed"]()
        bits[:, :, self.target] = 0
        self.loads()["packed"]()
        if not torch.equal(bits[:, :, self.target], rows):
            raise SystemExit("the packed pool brought back wrong bits")
        return saved.bytes / saved.link_bytes


def main(sample_path: str) -> None:
    sample, link, tables = torch.load(sample_path).cuda(), Link(), Tables()
    decode = Model.named(["decode"])["decode"]
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. Rates are GB/s.")
    for case in BF16_CASES:
        contest, size = Contest(case), BULK_TOKENS * case.token_bytes
        for data, values in (("real KV", sample), ("random bits", None)):
            contest.fill(values)
            ratio = contest.check()
            for what, copy, rivals in (("save", link.outward, contest.saves()), ("load", link.inward, contest.loads())):
                seconds = in_turns({"link": copy, **rivals}, 7)
                link_rate, packed, plain = (
                    Link.BYTES / seconds["link"],
                    size / seconds["packed"],
                    size / seconds["plain"],
                )
                cells = {"link": link_rate / 1e9, "plain": plain / 1e9, "packed": packed / 1e9}
                shares = {"of link": packed / link_rate, "of plain": packed / plain, "ratio": ratio}
                if values is not None:
                    _, beside = decode.beside_each(copy, rivals, size, 3)
                    shares |= {f"decode, {name}": result.slowdown for name, result in beside.items()}
                row = tables[f"Bulk {what}, {data}"][case.name]
                row |= {name: f"{rate:.1f}" for name, rate in cells.items()}
                row |= {name: f"{share:.3f}" for name, share in shares.items()}
    print(tables)


if __name__ == "__main__":
    main(*sys.argv[1:])
