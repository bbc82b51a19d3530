"""Longshore's pools and the peers', over one cache and the same slots."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from kv_cases import BULK_TOKENS, CASES, POOL_TOKENS, Case
from kv_timing import Work
from peers import release, sglang

from longshore import kv

LAYOUTS = ("page_major", "page_first", "layer_first")

ChooseSlots = Callable[[Case, int, int], np.ndarray]


def arguments(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sglang", type=Path, metavar="FOLDER", help="where get-sglang put SGLang's sources")
    parser.add_argument("--release", type=Path, metavar="FOLDER", help="where an earlier Longshore is installed")
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES], help="run only this case")
    parser.add_argument("--layout", action="append", choices=LAYOUTS, help="run only this layout")
    return parser


class Rivals:
    """A rival is named by its layout, after "SGLang" or "release" if it is a peer. Those have no page_major."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._cases = [case for case in CASES if not options.case or case.name in options.case]
        self.layouts = options.layout or LAYOUTS
        most = max(case.token_bytes for case in self._cases) * POOL_TOKENS
        self.memory = torch.randint(0, 256, (most,), dtype=torch.uint8, device="cuda")
        self.release = options.release and release.kv_of(options.release)
        self.kernels = options.sglang and sglang.Kernels(options.sglang, {case.row_bytes for case in self._cases})
        self.pinned = options.sglang and torch.empty_like(self.memory, device="cpu", pin_memory=True)

    def contests(self, choose_slots: ChooseSlots) -> Iterator["Contest"]:
        for case in self._cases:
            contest = Contest(self, case, choose_slots)
            contest.check()
            yield contest
            for pool in contest.pools.values():
                pool.close()


class Contest:
    """The cache's indices are on the GPU, as in SGLang. Host indices are on the host, unless a peer needs otherwise."""

    def __init__(self, rivals: Rivals, case: Case, choose_slots: ChooseSlots) -> None:
        self.case, self.bytes, self._choose_slots = case, BULK_TOKENS * case.token_bytes, choose_slots
        shape = (case.buffers_per_layer, case.layers, POOL_TOKENS, case.row_bytes)
        self._cache = rivals.memory[: case.token_bytes * POOL_TOKENS].view(shape)
        # Each buffer has a storage of its own, as in an engine; the pool checks every one on each call.
        layers = [tuple(map(torch.from_dlpack, layer)) for layer in self._cache.unbind(1)]
        self.pools = {layout: kv.HostPool(layers, POOL_TOKENS, case.page_tokens, layout) for layout in rivals.layouts}
        self._peers = {}
        for layout in (layout for layout in rivals.layouts if layout != "page_major"):
            if rivals.release:
                self.pools[f"release {layout}"] = rivals.release.HostPool(layers, POOL_TOKENS, case.page_tokens, layout)
            if rivals.kernels:
                peer = sglang.Pool(rivals.kernels, self._cache, rivals.pinned, layout, case.page_tokens)
                self._peers[f"SGLang {layout}"] = peer

    def slots(self, tokens: int, seed: int) -> torch.Tensor:
        return torch.from_numpy(self._choose_slots(self.case, tokens, seed))

    def loads(self, tokens: int = BULK_TOKENS) -> dict[str, Work]:
        device, host = self.slots(tokens, 1).cuda(), self.slots(tokens, 2)
        ours = {name: lambda pool=pool: pool.load(device, host) for name, pool in self.pools.items()}
        return ours | {name: peer.loader(device, host.cuda()) for name, peer in self._peers.items()}

    def saves(self) -> dict[str, Work]:
        device, host = self.slots(BULK_TOKENS, 3).cuda(), self.slots(BULK_TOKENS, 2)
        ours = {name: lambda pool=pool: pool.save(device, host) for name, pool in self.pools.items()}
        return ours | {name: peer.saver(device, host) for name, peer in self._peers.items()}

    def check(self) -> None:
        """Every rival's save and load bring every byte back."""
        source, target, saves = self.slots(BULK_TOKENS, 3).cuda(), self.slots(BULK_TOKENS, 1).cuda(), self.saves()
        for name, load in self.loads().items():
            rows = self._cache.random_()[:, :, source]
            saves[name]()
            load()
            if not torch.equal(self._cache[:, :, target], rows):
                raise SystemExit(f"{self.case.name}: {name} brought back wrong bytes")
