"""A model's pools under one of SGLang's storage back ends, which SGLang's own controller drives."""

import contextlib
import hashlib
from unittest import mock

import sglang_rig as rig  # isort: skip
import sglang_models as models
import torch
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.cpp_utils import native_hash
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import PrefetchOperation
from sglang.srt.runtime_context import get_parallel


class _Hashes:
    """SGLang would compile its own, which takes a minute."""

    @staticmethod
    def get_hash(raw, length, width, is_bigram, digest, page_size):
        hashes = []
        for start in range(0, length, page_size or length):
            digest = hashlib.sha256((digest or b"") + bytes(raw[start : start + (page_size or length)])).digest()
            hashes.append(digest.hex())
        return hashes if page_size else hashes[0]


@contextlib.contextmanager
def alone():
    """One rank, with no process group."""
    ranks = dict(tp_rank=0, tp_size=1, pp_rank=0, pp_size=1, attn_dcp_rank=0, attn_dcp_size=1)
    with mock.patch.object(native_hash, "_load_native_hash_module", lambda: _Hashes), get_parallel().override(**ranks):
        yield


def pin_only_with_a_gpu(entries):
    """SGLang reads a plain page into memory that torch pins."""
    for entry in entries:
        entry.host_pool.pin_memory &= torch.cuda.is_available()


class Stored:
    """A prompt is three pages."""

    PAGES, LOADED = [1, 2, 3], [9, 10, 11]

    def __init__(self, model):
        self.model, self.controller = model, model.controller
        self.tokens = list(range(3 * self.controller.page_size))
        self.keys = self.controller.get_hash_str(self.tokens, None, page_size=self.controller.page_size)

    def _others(self, sides):
        """Each other pool's part in a transfer. A window has all of so short a prompt."""
        others = []
        for name in self.model.group.entry_map:
            if name in self.model.sources:
                others.append(PoolTransfer(name=name, indices_from_pool=self.model.sources[name]))
            elif name != self.model.group.anchor_entry.name:
                policy = PoolHitPolicy.TRAILING_PAGES
                others.append(PoolTransfer(name=name, host_indices=sides[name], keys=self.keys, hit_policy=policy))
        return others

    def store(self):
        """Gives the cache's bytes after a hit in the host pool."""
        (saved,) = self.model.save(self.PAGES)
        self.controller.write_storage(saved.slots, self.tokens, self.keys, extra_pools=self._others(saved.sides))
        assert self.controller.ack_backup_queue.get(timeout=60).completed_tokens == len(self.tokens)
        return self._loaded(saved)

    def fetch(self):
        """The pages got by the main pool with its followers, and by each other; and the cache once they are loaded."""
        self.model.save([5])  # So that the pages lie elsewhere than they did.
        (room,) = self.model.save([6, 7, 8])
        others = self._others(room.sides)
        operation = PrefetchOperation(CacheRequestHandle("request", 0), self.tokens, pool_transfers=others or None)
        operation.hash_value, found = self.controller._storage_hit_query(operation)
        if not found:
            return [0], None
        operation.host_indices = room.slots[:found]
        self.controller.prefetch_buffer.put(operation)
        pages = []
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=60)).completed_req:
            if ack.completed_tokens is not None:
                pages.append(ack.completed_tokens // self.controller.page_size)
            pages += [ack.pool_hits[str(own.name)] for own in others if ack.pool_hits and not own.indices_from_pool]
        return pages, self._loaded(room)

    def _loaded(self, saved):
        for memory in self.model.memory:
            memory.zero_()
        self.model.load([saved], self.LOADED)
        return rig.bytes_of(*self.model.memory)


@contextlib.contextmanager
def stored(name, backend, extra, **arguments):
    with models.model(name, **{"hicache_storage_backend": backend, **arguments}) as model, alone():
        entries = model.group.entries
        pin_only_with_a_gpu(entries)
        model.controller.attach_storage_backend(backend, 1, "model", dict(extra), host_pools=entries)
        try:
            yield Stored(model)
        finally:
            model.controller.detach_storage_backend()


def check_a_restart(name, backend, extra, **arguments):
    with stored(name, backend, extra, **arguments) as first:
        expected = first.store()
    with stored(name, backend, extra, **arguments) as second:
        pages, loaded = second.fetch()
    assert set(pages) == {3} and expected.any() and torch.equal(loaded, expected)
