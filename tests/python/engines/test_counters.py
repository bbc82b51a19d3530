"""The totals that both plug-ins keep. They need no engine."""

import gc
import logging
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch

from longshore import kv
from longshore.integrations import Totals, _counters

LOG = logging.getLogger("counted")
# Only a test that fails waits this long.
PATIENCE = 30


class Queued:
    """A transfer on a GPU. On the CPU, none is still running or fails after its call."""

    bytes = link_bytes = 100

    def __init__(self, seconds=1.0, failure=None):
        self.seconds, self.failure, self.is_heard = seconds, failure, False

    def done(self):
        self.is_heard = self.seconds is not None
        if self.is_heard and self.failure:
            raise self.failure
        return self.is_heard

    synchronize = done


def lost_at(question):
    """A transfer whose GPU has stopped answering."""

    def refuse(_):
        raise RuntimeError("the driver failed")

    return type("Lost", (), {"seconds": 1.0, "bytes": 100, "link_bytes": 100, question: property(refuse)})()


@pytest.fixture
def counters(monkeypatch, caplog):
    """The test is their clock."""
    monkeypatch.setattr(_counters, "TICK_SECONDS", 3600)
    caplog.set_level(logging.INFO, LOG.name)
    return _counters.Counters(LOG, "pool")


def lines(caplog):
    return [record.message for record in caplog.records if record.name == LOG.name]


@pytest.mark.parametrize("direction", ["save", "load"])
def test_a_failure_is_neither_raised_nor_marked_as_heard(counters, direction):
    failed = Queued(None, IndexError("a bad index"))
    counters.add(direction, failed)
    failed.seconds = 1.0
    counters.add("load", Queued())
    counters.report()
    assert counters.totals()["load"].transfers >= 1 and not failed.is_heard


@pytest.mark.gpu
def test_the_pool_still_raises_a_failure_that_was_counted(counters):
    pool = kv.HostPool([torch.zeros(4, 64, device="cuda")], 4)
    counters.add("save", pool.save(torch.tensor([9], device="cuda"), [0]))
    torch.cuda.synchronize()
    counters.report()
    with pytest.raises(IndexError):
        pool.load([0], [0])


@pytest.mark.parametrize("question", ["seconds", "link_bytes"])
def test_a_transfer_that_the_driver_has_lost_is_left_out(counters, question):
    counters.add("load", lost_at(question))
    counters.add("load", Queued())
    assert counters.totals()["load"] == Totals(1, 100, 100, 1.0)


def test_totals_can_be_printed_whatever_they_hold():
    assert str(Totals()) == "0 transfers, 0.000 GB in 0.000 s (0.0 GB/s)"
    assert str(Totals(1, 10**9)) == "1 transfers, 1.000 GB in 0.000 s (0.0 GB/s)"
    assert str(Totals(2, 10**9, 10**9, 0.5)) == "2 transfers, 1.000 GB in 0.500 s (2.0 GB/s)"
    assert str(Totals(2, 10**9, 8 * 10**8, 0.5)) == "2 transfers, 1.000 GB in 0.500 s (2.0 GB/s, 1.25 to 1 on the link)"


def test_the_last_transfer_is_logged_once_with_no_further_call(counters, caplog):
    last = Queued(None)
    for transfer in (Queued(), Queued(), last):
        counters.add("save", transfer)
    last.seconds = 1.0
    for _ in range(2):
        counters._tick()
    assert [line.split(",")[1] for line in lines(caplog)] == [" pool: saved 1 transfers", " pool: saved 3 transfers"]
    for _ in range(100):
        counters._tick()
    assert len(lines(caplog)) == 2


def test_work_that_never_pauses_is_logged_every_tenth_tick(counters, caplog):
    for _ in range(30):
        counters.add("load", Queued())
        counters._tick()
    assert [line.split("loaded ")[1].split()[0] for line in lines(caplog)] == ["1", "11", "21"]


def test_their_thread_ends_with_them(monkeypatch):
    monkeypatch.setattr(_counters, "TICK_SECONDS", 0.001)
    others = set(threading.enumerate())
    counters = _counters.Counters(LOG, "pool")
    (thread,) = set(threading.enumerate()) - others
    del counters
    gc.collect()
    thread.join(PATIENCE)
    assert not thread.is_alive()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_they_count_can_use_them(counters):
    is_counting, is_forking = threading.Event(), threading.Event()
    os.register_at_fork(before=is_forking.set)

    class Slow:
        bytes = link_bytes = 100

        @property
        def seconds(self):
            is_counting.set()
            is_forking.wait()
            return 1.0

    threading.Thread(target=counters.add, args=("save", Slow())).start()
    assert is_counting.wait(PATIENCE)
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        os._exit(counters.totals()["save"].transfers)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


SERVER = f"""
import logging, sys, time, numpy as np
from longshore import kv
from longshore.integrations._counters import Counters

logging.basicConfig(stream=sys.stdout, level=logging.INFO)
pool, counters = kv.HostPool([np.zeros((4, 64))], 4), Counters(logging.getLogger(), "pool")
for slot in range(3):
    counters.add("save", pool.save([slot], [slot]))
counters.add("load", pool.load([0], [0]))
time.sleep({PATIENCE})
"""


def test_a_short_lived_server_has_logged_its_totals_before_it_is_killed():
    with subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE, text=True) as server:
        is_logged = any("saved 3 transfers" in line and "loaded 1 transfers" in line for line in server.stdout)
        server.terminate()
    assert is_logged and server.returncode == -signal.SIGTERM
