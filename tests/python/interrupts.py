"""Ctrl-C at chosen moments, with the real torch or with the virtual GPU's."""

import _thread
import signal
import threading
from functools import partial
from operator import methodcaller

import numpy as np
import pytest

from longshore import jagged, kv

STALL_CYCLES = 3_000_000_000  # more than a second


def after_ctrl_c(function, *arguments):
    """Calls `function` with SIGINT pending. No bytecode runs in between, which would handle the signal first."""
    list(map(methodcaller("__call__"), [_thread.interrupt_main, partial(function, *arguments)]))


def interrupt(wait):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A script's background jobs start with it ignored.
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        wait()


def check_that_ctrl_c_ends_every_wait(torch):
    def put(*values):
        return torch.from_numpy(np.array(values)).to("cuda")

    with torch.cuda.stream(torch.cuda.Stream()):
        cache, one, batch = put([1], [2]), put(1), [put(0, 9), put(0, 1), put(0, 3), put(5, 3, 5)]
        pool, on_host = kv.HostPool([cache], slots=2), np.zeros((2, 1))
        waits = [
            lambda: pool.save(one, [0]).synchronize(),
            lambda: kv.copy_rows(on_host, one, on_host, [0]),
            lambda: jagged.unique_indices(*batch),
        ]
        for wait in waits:
            wait()
            torch.cuda._sleep(STALL_CYCLES)
            behind = pool.save(one, [1])
            interrupt(wait)
            # The stand-in's outputs wait for the stream as they are made, which is none of our doing.
            assert not behind.done() or (wait is waits[2] and torch.version.hip)
            behind.synchronize()

        # It waits for work that is not ours too. Had it not heard in time, the pool would be closed.
        torch.cuda._sleep(STALL_CYCLES)
        interrupt(pool.close)
        pool.load([0], [1])
        pool.close()
        assert cache.cpu().numpy().tolist() == [[2], [2]]
        assert jagged.unique_indices(*batch)[2].cpu().numpy().tolist() == [3, 5]
