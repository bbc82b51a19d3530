"""Tensor-parallel ranks as real processes, each with SGLang's own prefix tree and controller, and no model."""

import contextlib
import functools
import multiprocessing.connection
import multiprocessing.forkserver
import os
import tempfile
import time
import traceback
from array import array
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import sglang_rig as rig  # isort: skip
import sglang_models as models
import stand_ins
import torch

stand_ins.for_sglangs_tree()

from sglang.srt.mem_cache.base_prefix_cache import EvictParams, InsertParams, MatchPrefixParams  # noqa: E402
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot  # noqa: E402
from sglang.srt.mem_cache.radix_cache import RadixKey  # noqa: E402
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache  # noqa: E402

from longshore import kv  # noqa: E402

SHARED = "LONGSHORE_SGLANG_SHARED"
# SGLang's default, in Rust, runs only on the torch that it was built with.
TREE_CORE = os.environ.get("SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND", "python")
PAGE = 64
PROMPT_TOKENS = 2 * PAGE


class Failure(str):
    """The traceback of what a rank raised."""


@functools.cache
def _processes():
    """They are forked from one that has imported SGLang, unless that would have started a GPU."""
    if torch.cuda.is_available():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    with mock.patch.dict(os.environ, PYTHONPATH=path, OMP_NUM_THREADS="1"):
        multiprocessing.forkserver.ensure_running()
    return context


def outcomes(work, count, *arguments):
    """What `work(rank, *arguments)` gives in each rank: its result, a `Failure`, or None if the rank was killed.

    All are then killed, as SGLang kills its own.
    """
    results, pipes, processes = {}, {}, []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                ours, theirs = _processes().Pipe()
                process = _processes().Process(target=_main, args=(rank, count, folder, theirs, work, arguments))
                process.start()
                processes.append(process)
                theirs.close()
                pipes[ours] = rank
            while waiting := [pipe for pipe, rank in pipes.items() if rank not in results]:
                ready = multiprocessing.connection.wait(waiting, timeout=600)
                assert ready, f"only these ranks have ended: {results}"
                for pipe in ready:
                    results[pipes[pipe]] = None
                    with contextlib.suppress(EOFError):
                        results[pipes[pipe]] = pipe.recv()
        finally:
            for process in processes:
                process.kill()
                process.join()
    return [results[rank] for rank in range(count)]


def run(work, count, *arguments):
    """The same, where no rank may fail."""
    results = outcomes(work, count, *arguments)
    failures = [result for result in results if isinstance(result, Failure)]
    assert not failures, "\n".join(failures)
    return results


def _main(rank, count, folder, pipe, work, arguments):
    # Gloo carries all of SGLang's own agreements, so that the only shared memory is Longshore's.
    os.environ.update({SHARED: "1", "GLOO_SOCKET_IFNAME": "lo", "SGLANG_OPT_SCHEDULER_SHM_SYNC": "0"})
    try:
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=count)
        pipe.send(work(rank, *arguments))
    except Exception:
        pipe.send(Failure(traceback.format_exc()))
        os._exit(1)
    pipe.recv()  # Others may still be in a collective with this one.


def segments():
    """The size of each System V segment that this process has attached, by its id."""
    sizes = {}
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/SYSV" in line:
            span, *_, identity = line.split()[:5]
            start, end = (int(address, 16) for address in span.split("-"))
            sizes[identity] = sizes.get(identity, 0) + end - start
    return sizes


class SlowLink:
    """This rank's transfers run in order, but only after a while of being waited for or asked about."""

    def __init__(self, before_each=lambda: time.sleep(0.02)):
        self._queue, self._before_each = [], before_each
        for name in ("save", "load"):
            setattr(kv.HostPool, name, self._late(getattr(kv.HostPool, name)))

    def _late(self, method):
        def queue(pool, device_indices, host_indices, layers=None, stream=None):
            start = functools.partial(method, pool, device_indices.clone(), host_indices.clone(), layers)
            self._queue.append(transfer := _Late(self, start))
            return transfer

        return queue

    def drain(self, until=None):
        while self._queue and not (until and until.real):
            self._before_each()
            late = self._queue.pop(0)
            late.real = late.start()
            late.real.synchronize()


class _Late:
    def __init__(self, link, start):
        self.start, self.real, self._link, self._questions = start, None, link, 0

    def __getattr__(self, name):
        return getattr(self.real, name, None)

    def wait_layer(self, layer):
        pass

    def synchronize(self):
        self._link.drain(until=self)

    def done(self):
        self._questions += 1
        if self._questions > 3:
            self.synchronize()
        return self.real is not None


class Server:
    """One rank of a model with MLA and an indexer. A prompt is a number, which decides its tokens and their rows."""

    def __init__(self, link=None, **model):
        params, _ = models.indexed(**model)
        params.tp_cache_group = torch.distributed.group.WORLD
        params.tree_slots, params.tree_core_backend = (TreeSlot(component="FULL", family=TREE_TOKEN),), TREE_CORE
        self.tree, self._allocator, self._link = UnifiedRadixCache(params), params.token_to_kv_pool_allocator, link
        self.tree.init_hicache(SimpleNamespace(file_storage_path=None), params)
        cache = self._allocator.get_kvcache()
        self._pages = [layer.view(torch.uint8).view(len(layer) // PAGE, -1) for layer in cache.kv_buffer] + list(
            cache.index_k_with_scale_buffer
        )

    def _key(self, prompt):
        return RadixKey(array("q", [prompt] * PROMPT_TOKENS))

    def _rows(self, prompt):
        generator = torch.Generator().manual_seed(prompt)
        shapes = ((PROMPT_TOKENS // PAGE, layer.shape[1] // 8) for layer in self._pages)
        return [torch.randint(1 << 62, shape, generator=generator).view(torch.uint8).to(rig.DEVICE) for shape in shapes]

    def _wait_for_the_link(self):
        """As the model's stream would."""
        if self._link:
            self._link.drain()

    def compute(self, prompt):
        tokens = self._allocator.alloc(PROMPT_TOKENS)
        self._wait_for_the_link()
        for layer, rows in zip(self._pages, self._rows(prompt), strict=True):
            layer[tokens[::PAGE] // PAGE] = rows
        self.tree.insert(InsertParams(key=self._key(prompt), value=tokens))
        self.settle()

    def evict(self):
        assert self.tree.evict(EvictParams(num_tokens=PROMPT_TOKENS)).num_tokens_evicted == PROMPT_TOKENS

    def settle(self):
        while self.tree.transfers_in_flight():
            self.tree.check_hicache_events()

    def hit(self, prompt):
        """Whether the host has it. If so it is loaded, and every buffer must be right."""
        match = self.tree.match_prefix(MatchPrefixParams(key=self._key(prompt)))
        if match.host_hit_length < PROMPT_TOKENS:
            return False
        assert self.tree.load_back(match.best_match_node)
        self.tree.ready_to_load_host_cache()
        self.settle()
        pages = self.tree.path_device_indices(match.best_match_node)[::PAGE] // PAGE
        for number, (layer, rows) in enumerate(zip(self._pages, self._rows(prompt), strict=True)):
            assert self._is_right(number, layer[pages], rows), f"buffer {number} of prompt {prompt} is wrong"
        return True

    def _is_right(self, number, loaded, computed):
        return torch.equal(loaded, computed)
