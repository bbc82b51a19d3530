"""Ctrl-C comes out of every KV call as it is, and ends every wait."""

import logging
import os
import signal
import subprocess
import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from interrupts import after_ctrl_c, check_that_ctrl_c_ends_every_wait

from longshore import _native, kv


def test_ctrl_c_is_raised_whatever_the_call_was_about_to_say():
    rows, bf16, one = np.zeros((4, 8)), np.zeros((4, 64), ml_dtypes.bfloat16), np.array([0])
    pool, progress = _native.HostPool([rows], 4, kv._Choices(), None, lambda *_: None), lambda *_: None
    for function, *arguments in [
        (_native.HostPool, [bf16], 4, kv._Choices(packed=True), None, progress),
        (_native.HostPool, [rows], 4, kv._Choices(name=f"interrupted {os.getpid()}"), None, progress),
        *[
            (_native.copy_rows, rows, one, src, one, None, None)
            for src in (bf16, torch.zeros(4, 8), None, rows.astype(object), torch.zeros(4, 8).to_sparse())
        ],
        *[(_native.copy_rows, rows, slots, rows, one, None, None) for slots in (rows[0], [0.5], [1 << 70])],
        *[(pool.send, True, one, one, layers, None) for layers in (3, [0.5], [-1])],
        (pool.send, True, one, one, None, "a stream"),
    ]:
        with pytest.raises(KeyboardInterrupt):
            after_ctrl_c(function, *arguments)


@pytest.mark.parametrize("exception", [KeyboardInterrupt, ZeroDivisionError])
def test_what_an_argument_raises_comes_through(exception):
    def fail(*_):
        raise exception

    pool = kv.HostPool([np.zeros((4, 8))], slots=4)
    number, numbers = type("Number", (), {"__index__": fail})(), type("Numbers", (), {"__iter__": fail})()
    tensor = torch.tensor([0]).as_subclass(type("Tensor", (torch.Tensor,), {"stride": fail}))
    for arguments in [([number], [0]), (tensor, [0]), ([0], [0], [number]), ([0], [0], numbers)]:
        with pytest.raises(exception):
            pool.save(*arguments)


def test_a_warning_that_is_an_error_stops_the_pool():
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="holds float16, not bfloat16"):
        warnings.simplefilter("error")
        kv.HostPool([np.zeros((4, 64), np.float16)], slots=4, packed=True)


def test_ctrl_c_while_pinning_is_not_lost(monkeypatch):
    monkeypatch.setattr(logging.getLogger("longshore"), "info", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        kv.HostPool([np.zeros((1, 8))], slots=4)


def test_ctrl_c_stops_the_pinning():
    program = """if True:
        import _thread, numpy
        from longshore import _native, kv
        try:
            rows = numpy.zeros((1, 1 << 17))
            _native.HostPool([rows], 2048, kv._Choices(), None, lambda *_: _thread.interrupt_main())
        except KeyboardInterrupt:
            print(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10)
    """
    environment = os.environ | {"RAYON_NUM_THREADS": "1"}
    assert int(subprocess.check_output([sys.executable, "-c", program], env=environment)) < 1024


@pytest.mark.gpu
def test_ctrl_c_ends_every_wait():
    check_that_ctrl_c_ends_every_wait(torch)
