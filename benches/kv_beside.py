"""KV transfer beside a running model: Longshore, its peers and the link, in turns, in one run.

    benches/peers/get-sglang dist/sglang
    python benches/kv_beside.py --sglang dist/sglang --chart docs/kv-rates.svg

A peer that is not named is left out. Pages lie at random, and one-token pages come in runs of 256, as in a server.
"""

import random
import statistics
import time
from pathlib import Path

import kv_chart
import kv_rivals
import torch
from kv_cases import BULK_TOKENS, Case
from kv_models import Model
from kv_rivals import Contest
from kv_timing import Link, Work, event, in_turns, wall_seconds
from report import Tables

OWN_COPY_BYTES = 256 << 10


def stall() -> None:
    """Holds the current stream for some milliseconds, in which the host queues what is to be timed."""
    torch.cuda._sleep(20_000_000)


def lateness(contest: Contest, layout: str, is_queued: bool) -> float:
    """The most by which layer n of L, counted from 1, is ready later than n / L of a load.

    The load starts with the call; or, if it `is_queued`, when the call has long returned.
    """
    device, host, count = contest.slots(BULK_TOKENS, 1).cuda(), contest.slots(BULK_TOKENS, 2), contest.case.layers
    side, lates = torch.cuda.Stream(), []
    for _ in range(7):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            if is_queued:
                stall()
            start, transfer, end = event(), contest.pools[layout].load(device, host), event()
        ready = []
        for layer in range(count):
            transfer.wait_layer(layer)
            ready.append(event())
        torch.cuda.synchronize()
        shares = [start.elapsed_time(mark) / start.elapsed_time(end) for mark in ready]
        lates.append(max(share - (layer + 1) / count for layer, share in enumerate(shares)))
    return statistics.median(lates)


def own_copy_seconds(transfer: Work, inward: bool) -> list[float]:
    """A model's small copy in the same direction, at random moments of transfers that never pause."""
    pair = [
        torch.empty(OWN_COPY_BYTES, dtype=torch.uint8, **where) for where in ({"device": "cuda"}, {"pin_memory": True})
    ]
    side, own, times = torch.cuda.Stream(), torch.cuda.Stream(), []
    for _ in range(15):
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            # Long enough to outlast the host's part in them.
            for _ in range(6):
                transfer()
        time.sleep(random.uniform(0, 3e-4))
        # By the host's clock, since an event before the copy may wait in the same queue.
        with torch.cuda.stream(own):
            start = time.perf_counter()
            pair[not inward].copy_(pair[inward], non_blocking=True)
            own.synchronize()
            times.append(time.perf_counter() - start)
    return times


def both_ways(contest: Contest, layout: str, link: Link) -> tuple[float, float]:
    """The link's rate both ways at once, and the share of it that loads and saves reach together."""
    slots = [contest.slots(2 * BULK_TOKENS, seed).view(2, -1) for seed in (1, 2)]
    (to, source), (loaded, saved), pool = slots[0].cuda(), slots[1], contest.pools[layout]
    turns, streams = max(1, Link.BYTES // contest.bytes), (torch.cuda.Stream(), torch.cuda.Stream())

    def transfers() -> None:
        for _ in range(turns):
            pool.load(to, loaded, stream=streams[0])
            pool.save(source, saved, stream=streams[1])

    seconds = in_turns({"link": link.both_ways, "ours": transfers}, 7, wall_seconds)
    rate = 2 * Link.BYTES / seconds["link"]
    return rate, 2 * turns * contest.bytes / seconds["ours"] / rate


def main() -> None:
    parser = kv_rivals.arguments(__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", action="append", choices=Model.NAMES, help="run only beside this model")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw the loads beside layers")
    options = parser.parse_args()
    rivals, link, tables, drawn = kv_rivals.Rivals(options), Link(), Tables(), Tables()
    models = Model.named(options.model or Model.NAMES)

    for contest in rivals.contests(Case.as_in_a_server):
        case, loads, saves = contest.case.name, contest.loads(), contest.saves()
        for what, copy, works in (("Load", link.inward, loads), ("Save", link.outward, saves)):
            for phase, model in models.items():
                rate, results = model.beside_each(copy, works, contest.bytes, options.rounds)
                cells = {name: f"{result.share:.2f}, {result.slowdown:.3f}" for name, result in results.items()}
                tables[f"{what} beside {phase}: share of the link, slow-down"][case] = {
                    "link": f"{rate / 1e9:.1f}",
                    **cells,
                }
                if (what, phase) == ("Load", "layers"):
                    drawn["share of the link"][case] = {name: result.share for name, result in results.items()}
                    drawn["the model's slow-down"][case] = {name: result.slowdown for name, result in results.items()}

        for layout in rivals.layouts[:1]:
            row = tables[f"In {layout}"][case]
            row["lateness, queued"], row["from the call"] = (
                f"{lateness(contest, layout, q):.2f}" for q in (True, False)
            )
            for what, works in (("load", loads), ("save", saves)):
                times = own_copy_seconds(works[layout], what == "load")
                row[f"own copy in a {what}, ms"] = f"{statistics.median(times) * 1e3:.2f} ({max(times) * 1e3:.2f})"
            rate, share = both_ways(contest, layout, link)
            row |= {"link both ways": f"{rate / 1e9:.1f}", "both at once": f"{share:.2f}"}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}. The link is in GB/s.", tables, sep="\n")
    if options.chart:
        kv_chart.draw(drawn, options.chart)


if __name__ == "__main__":
    main()
