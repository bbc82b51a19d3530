"""`HostPool(name=...)`, in real processes."""

import subprocess
import sys
import uuid
from contextlib import ExitStack

import numpy as np
import pytest

from longshore import kv

# Saves the slot that has its number, says so, and waits to be killed.
RANK = """
import sys, numpy as np
from longshore import kv
name, rank, device = sys.argv[1], int(sys.argv[2]), sys.argv[3]
cache = np.full((4, 576), rank + 1, np.float16)
if device == "cuda":
    import torch
    cache = torch.from_numpy(cache).cuda()
pool = kv.HostPool([cache], 4, name=name)
pool.save(np.array([0]), np.array([rank])).synchronize()
print("saved", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def name():
    return f"../a pool/{uuid.uuid4()}"


def test_a_rank_loads_what_killed_ranks_saved(place, name):
    cache, slots = place(np.zeros((4, 576), np.float16)), np.arange(4)
    with ExitStack() as stack:
        ranks = []
        for rank, device in enumerate([place.name, place.name, "numpy"]):
            command = [sys.executable, "-c", RANK, name, str(rank), device]
            ranks.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)))
            stack.callback(ranks[-1].kill)
        pool = kv.HostPool([cache], 4, name=name)
        assert [rank.stdout.readline() for rank in ranks] == [b"saved\n"] * 3

    with pool:
        pool.load(slots, slots).synchronize()
    assert np.array_equal(place.fetch(cache), np.repeat([[1], [2], [3], [0]], 576, axis=1))
    with kv.HostPool([cache], 4, name=name) as afresh:
        assert not afresh.host_layers[0].any()


@pytest.mark.parametrize(
    ("shape", "dtype", "slots", "layout"),
    [
        ((4, 8, 2), np.float16, 4, "page_first"),
        ((4, 2, 8), np.int16, 4, "page_first"),
        ((4, 2, 8), np.float16, 5, "page_first"),
        ((4, 2, 8), np.float16, 4, "layer_first"),
    ],
)
def test_another_shape_is_refused(name, shape, dtype, slots, layout):
    with kv.HostPool([np.zeros((4, 2, 8), np.float16)], 4, name=name) as first:
        first.host_layers[0][:] = 7
        with pytest.raises(ValueError, match=r"name: .* is in use as .*float16\[2, 8\]"):
            kv.HostPool([np.zeros(shape, dtype)], slots, layout=layout, name=name)
        # A rank's own cache may have any number of slots.
        with kv.HostPool([np.zeros((9, 2, 8), np.float16)], 4, name=name) as second:
            assert (second.host_layers[0] == 7).all()


@pytest.mark.parametrize(("name", "error"), [("", ValueError), (b"pool", TypeError)])
def test_a_bad_name_is_refused(name, error):
    with pytest.raises(error, match="name: "):
        kv.HostPool([np.zeros((4, 4))], 4, name=name)
