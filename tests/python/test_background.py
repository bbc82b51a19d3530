"""The suite as a script's background job, which starts with SIGINT ignored."""

import signal
import subprocess
import sys

import pytest


def test_ctrl_c_reaches_a_test_and_its_children():
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert subprocess.run(["sh", "-c", "kill -INT $$"]).returncode == -signal.SIGINT


def test_it_does_so_in_the_background_too():
    test = f"{__file__}::{test_ctrl_c_reaches_a_test_and_its_children.__name__}"
    command = ["sh", "-c", '"$@" & wait $!', "-", sys.executable, "-m", "pytest", test]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
