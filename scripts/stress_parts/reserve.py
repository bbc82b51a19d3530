"""The exact code's reserve, under rows that do not shrink."""

import contextlib
import ctypes
import resource
from collections.abc import Iterator

import numpy as np

from .cache import Cache, Pool, Tenant
from .child import Child
from .device import IS_REAL_TORCH, Size, expect
from .footprint import address_space_bytes
from .kinds import CARRIERS, LIKE_A_MODELS, RANDOM_BITS, Kind


def expect_bounded(pool: Pool, cache: Cache, slots_in_saves: int) -> None:
    """Random bits take a little more than in a plain pool, and a save needs new blocks before it frees the old."""
    row_bytes = cache.sample.rows[0].nbytes
    ratio = pool.host.nbytes / (cache.slots * len(cache.bits) * row_bytes)
    most = (1.1 if row_bytes >= 2048 else 1.4) + 0.6 * slots_in_saves / cache.slots
    expect(ratio <= most, f"{pool.kind} takes {ratio:.2f} times the memory of a plain pool, not {most:.2f} at most")


def fill_a_reserve(size: Size, turn: int) -> None:
    """Overwriting gives blocks back."""
    cache = Cache(4 * size.slots, size.width)
    pool = cache.pool(Kind(codec="exact", page_slots=4, carrier=CARRIERS[turn % len(CARRIERS)]))
    tenant, first_bytes, saves = Tenant(cache, np.random.default_rng(turn)), pool.host.nbytes, 8
    for rows in (RANDOM_BITS, RANDOM_BITS, LIKE_A_MODELS, RANDOM_BITS):
        for host in np.split(tenant.rng.permutation(cache.slots), saves):
            tenant.save(pool, host, rows)
    tenant.audit(pool, "a pool of random bits")
    expect(pool.host.nbytes > first_bytes, "random bits needed no reserve")
    expect_bounded(pool, cache, cache.slots // saves)


def refuse_growth(child: Child, turn: int) -> None:
    """In a process of its own, since every thread would run out of memory."""
    child.give_role("refused", turn)
    child.expect_end(0)


@contextlib.contextmanager
def no_room_to_grow() -> Iterator[None]:
    if IS_REAL_TORCH:
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (address_space_bytes() + (4 << 20), before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)
    else:  # The virtual GPU's sanitizer needs its address space.
        refuse_sizes_from = ctypes.CDLL(None).vgpu_refuse_sizes_from
        refuse_sizes_from(ctypes.c_uint64(4096))
        try:
            yield
        finally:
            refuse_sizes_from(ctypes.c_uint64(2**64 - 1))


def be_refused(turn: int) -> None:
    """A save and an import that are refused write nothing, and work once there is memory again."""
    # With real torch, one step of the reserve's growth must be more than the room that is left for all else.
    slots, width, pool_slots = (512, 8192, 16384) if IS_REAL_TORCH else (48, 128, 48)
    cache, kind = Cache(slots, width), Kind(codec="exact", page_slots=4, carrier=CARRIERS[turn % len(CARRIERS)])
    tenant, pool = Tenant(cache, np.random.default_rng(turn)), cache.pool(kind, pool_slots)
    (packing, random), donor = tenant.two_sets(slots // 2), cache.pool(kind)
    for host in packing, random:
        tenant.save(donor, host, RANDOM_BITS)
    everything = np.arange(slots)
    data = donor.host.export_slots(everything)

    tenant.save(pool, random[: slots // 16], RANDOM_BITS)
    tenant.save(pool, packing, LIKE_A_MODELS)
    tenant.audit(pool, "slots before a refusal")
    for what, call in [
        ("a save", lambda: pool.host.save(everything, everything)),
        ("an import", lambda: pool.host.import_slots(everything, data)),
    ]:
        tenant.fill(everything, tenant.choose_rows(slots, RANDOM_BITS)).synchronize()
        with contextlib.suppress(MemoryError), no_room_to_grow():
            call()
            expect(False, f"{what} was not refused")
        tenant.audit(pool, f"slots after {what} was refused")

    pool.host.import_slots(everything, data)
    pool.held[:] = donor.held
    tenant.save(pool, packing, RANDOM_BITS)
    tenant.audit(pool, "slots once there is memory again")
