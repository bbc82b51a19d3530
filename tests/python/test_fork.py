"""A child that is forked while another thread is in Longshore, as a `DataLoader`'s worker may be."""

import subprocess
import sys

import pytest

# A new process, so that the other thread's first call is the first of all.
SCRIPT = """
import os, signal, sys, threading, torch
from longshore import jagged, kv

bases, groups, offsets, ids = (torch.tensor(a, device=sys.argv[1]) for a in ([0, 9], [0, 1], [0, 3], [7, 3, 7]))
deduplicator = jagged.Deduplicator(bases, groups, max_ids=3)
pool = kv.HostPool([ids.clone()], slots=3)
size, stop = deduplicator.workspace_bytes, threading.Event()

def work():
    while not stop.is_set():
        deduplicator.unique_indices(offsets, ids)
        pool.save(groups, [0, 1]).synchronize()

def child():
    assert deduplicator.workspace_bytes == size
    for check in (
        lambda: deduplicator.unique_indices(offsets, ids)[2].tolist() == [3, 7],
        lambda: deduplicator.enqueue(offsets, ids).check() == 2,
        lambda: pool.save([0], [2]).done() and pool.host_layers[0][2] == 7,
    ):
        try:
            assert check()
        except RuntimeError as error:
            assert ids.is_cuda and "was forked" in str(error)

thread = threading.Thread(target=work, daemon=True)
thread.start()
for _ in range(20):
    if os.fork() == 0:
        signal.alarm(60)
        child()
        os._exit(0)
    assert os.wait()[1] == 0
stop.set()
thread.join()
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_child_works_or_is_told_why_it_cannot(device):
    subprocess.run([sys.executable, "-c", SCRIPT, device], check=True)
