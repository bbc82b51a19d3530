"""The package as a whole, mostly in fresh processes."""

import json
import subprocess
import sys

import pytest

import longshore


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_importing_needs_no_array_library_and_starts_nothing():
    script = """
import os, sys
sys.modules["torch"] = sys.modules["numpy"] = None
import longshore
maps = open("/proc/self/maps").read()
print(len(os.listdir("/proc/self/task")), "libcuda" in maps or "libamdhip" in maps)
"""
    assert python("-c", script).split() == ["1", "False"]


def test_a_child_forked_after_work_on_the_cpu_works():
    script = """
import os, numpy as np
from longshore import kv
def copy():
    dst, slots = np.zeros((64, 1 << 16), np.uint8), np.arange(64)
    kv.copy_rows(dst, slots, dst + 1, slots)
    return int(dst.min())
copy()
if os.fork() == 0:
    os._exit(copy() + 40)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python("-c", script) == "41\n"


@pytest.mark.gpu
def test_a_child_forked_after_work_on_the_gpu_is_told_why_it_cannot():
    script = """
import os, torch
from longshore import kv
slots = torch.arange(4)
pool = kv.HostPool([torch.zeros(4, 4, device="cuda")], 4)
if os.fork() == 0:
    try:
        pool.save(slots, slots)
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "fork" in python("-c", script)


@pytest.mark.gpu
def test_a_program_may_end_with_transfers_under_way():
    script = """
import torch
from longshore import kv
slots = torch.arange(4096, device="cuda")
pool = kv.HostPool([torch.zeros(4096, 4096, device="cuda")], 4096)
torch.cuda._sleep(200_000_000)
transfers = [pool.save(slots, torch.arange(4096)), pool.load(slots, slots)]
print(transfers[1].done())
"""
    assert python("-c", script) == "False\n"


def test_the_command_finds_the_compiler_that_pip_installed():
    pytest.importorskip("nvidia", reason="no NVIDIA package is installed")
    report = json.loads(python("-m", "longshore", "info", "--json"))
    assert report["version"] == longshore.__version__
    assert report["platforms"][0]["compiler"]["version"].startswith("NVRTC")


def test_the_stubs_match_the_native_module(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "allowed").write_text("longshore._native.__all__")  # PyO3 makes one.
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*,numpy.*]\nfollow_imports = skip\n")
    options = ["--mypy-config-file", tmp_path / "mypy.ini", "--allowlist", tmp_path / "allowed"]
    assert "Success" in python("-m", "mypy.stubtest", "longshore._native", *options)
