import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/resume_generation.py"


def test_generation_resumes_with_the_logits_of_an_unbroken_run():
    pytest.importorskip("transformers")
    weights = ["--random-weights"] if os.environ.get("HF_HUB_OFFLINE") else []
    done = subprocess.run([sys.executable, EXAMPLE, *weights], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "equal those of an unbroken run" in done.stdout
