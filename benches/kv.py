"""KV transfer on an idle GPU: Longshore, its peers and the link, in turns, in one run.

    benches/peers/get-sglang dist/sglang
    python benches/kv.py --sglang dist/sglang

A peer that is not named is left out. Pages lie at random, one-token pages too.
"""

import kv_rivals
import torch
from kv_cases import Case
from kv_timing import Link, Work, in_turns, shares_of_link, wall_seconds
from report import Tables

SMALL_TOKENS = 64


def second_of_two(work: Work) -> float:
    """Whoever follows another library finds the CPU's caches cold, which costs a small load some 10 µs."""
    wall_seconds(work)
    return wall_seconds(work)


def main() -> None:
    rivals, link, tables = kv_rivals.Rivals(kv_rivals.arguments(__doc__).parse_args()), Link(), Tables()
    for contest in rivals.contests(Case.random_pages):
        case, link_rates = contest.case, {}
        for what, copy, works in (("load", link.inward, contest.loads()), ("save", link.outward, contest.saves())):
            link_rates[what], shares = shares_of_link(copy, works, contest.bytes, 11)
            cells = {name: f"{share:.2f}" for name, share in shares.items()}
            tables[f"Bulk {what}, as a share of the link"][case.name] = {
                "link": f"{link_rates[what] / 1e9:.1f}",
                **cells,
            }

        wire = SMALL_TOKENS * case.token_bytes / link_rates["load"]
        small = in_turns(contest.loads(SMALL_TOKENS), 31, second_of_two)
        beyond = {name: f"{(seconds - wire) * 1e6:+.0f}" for name, seconds in small.items()}
        tables["Load of 64 tokens, microseconds"][case.name] = {"on the link": f"{wire * 1e6:.0f}", **beyond}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. The link is in GB/s.", tables, sep="\n")


if __name__ == "__main__":
    main()
