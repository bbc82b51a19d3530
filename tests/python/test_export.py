"""Slots as bytes, from Python. The Rust suite holds the format, and tries every layout and every kind of damage."""

import mmap
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from longshore import kv

CODES = {"plain": {}, "packed": {"packed": True}} | {
    name: {"codec": name} for name in ("exact", "lossy8", "lossy5", "lossy4")
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("code", CODES)
def test_slots_come_back_through_a_file_into_another_pool(code, device, tmp_path):
    torch.manual_seed(0)
    old, new = torch.randn(2, 3, 2, 300, 4, 64, device=device).bfloat16()
    with kv.HostPool([tuple(layer) for layer in old], 500, **CODES[code]) as pool:
        pool.save(range(300), range(100, 400))
        (tmp_path / "slots").write_bytes(pool.export_slots(torch.arange(100, 400, device=device)))
        pool.load(range(300), range(100, 400))
    with kv.HostPool([tuple(layer) for layer in new], 320, 16, "page_major", **CODES[code]) as pool:
        pool.import_slots(range(299, -1, -1), (tmp_path / "slots").read_bytes())
        pool.load(range(300), range(299, -1, -1))
    assert torch.equal(old, new)


def test_numpy_torch_and_the_callers_strides_give_the_same_bytes(place, rng):
    rows = rng.random((8, 3, 5, 2), np.float32)
    with kv.HostPool([rows], 8) as plain, kv.HostPool([place(rows)], 8) as pool:
        for each in (plain, pool):
            each.save(range(8), range(8))
        expected = plain.export_slots([5, 2, 2])
        assert pool.export_slots([5, 2, 2]) == expected and rows[[5, 2, 2]].tobytes() in expected
    with kv.HostPool.over([rows], [np.asfortranarray(rows)]) as pool:
        assert pool.export_slots([5, 2, 2]) == expected


def test_a_golden_file_of_the_rust_suite_opens():
    golden = Path(__file__).parents[2] / "crates/longshore-kv/tests/data/plain.slots"
    if not golden.exists():
        pytest.skip("it needs the crates' sources")
    keys, values, latents = (torch.zeros(1, *row, dtype=torch.bfloat16) for row in ((88,), (2, 64), (64,)))
    with kv.HostPool([(keys, values), (latents, torch.zeros(1, 3, dtype=torch.int16))], 34) as pool:
        pool.import_slots(range(34), golden.read_bytes())
        assert (pool.host_layers[1][0] == 0).nonzero().tolist() == [[slot, 5] for slot in range(0, 34, 3)]


def test_any_buffer_is_taken_and_other_things_are_refused():
    with kv.HostPool([np.ones((4, 8), np.float32)], 8) as pool:
        pool.save([0], [0])
        data = pool.export_slots([0])
        mapped = mmap.mmap(-1, len(data))
        mapped.write(data)
        for slot, form in enumerate((bytearray(data), memoryview(data), np.frombuffer(data, np.uint8), mapped), 1):
            pool.import_slots([slot], form)
        for bad in ("slots.bin", None, len(data), list(data)):
            with pytest.raises(TypeError, match="data: expected bytes"):
                pool.import_slots([5], bad)
        with pytest.raises(ValueError, match="data: it is damaged"):
            pool.import_slots([5], data[:-20] + bytes(20))
        with pytest.raises(IndexError, match=r"host_indices\[0\] is -1"):
            pool.export_slots([-1])
        pool.import_slots([], pool.export_slots([]))
        assert pool.host_layers[0].sum(axis=1).tolist() == [8] * 5 + [0] * 3
    with pytest.raises(ValueError, match="closed"):
        pool.export_slots([0])


def test_autograd_hears_of_an_import():
    host, weight = torch.ones(4, 8), torch.ones(8, requires_grad=True)
    with kv.HostPool.over([torch.ones(4, 8)], [host]) as pool:
        loss = (host * weight).sum()
        pool.import_slots([0], pool.export_slots([1]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_save_that_changes_the_length_meanwhile_gives_an_error_or_whole_bytes():
    cache = torch.ones(2, 4096, dtype=torch.bfloat16)
    cache[1, ::2] = 0  # Its tiles are wide.
    with kv.HostPool([cache], 256, packed=True) as pool:
        saves = threading.Thread(target=lambda: [pool.save([n % 2] * 128, range(128)) for n in range(100)])
        saves.start()
        while saves.is_alive():
            try:
                data = pool.export_slots(range(128))
            except ValueError as error:
                assert "was written while it was exported" in str(error)
            else:
                pool.import_slots(range(128, 256), data)
                assert pool.export_slots(range(128, 256)) == data
