"""A release and today's code, side by side. `scripts/check-release` builds both, and runs these tests."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def pytest_addoption(parser):
    parser.addoption("--release", type=Path, help="the folder with a release's sources/, site/ and api/")
    parser.addoption("--site", type=Path, help="where today's wheel is installed")
    parser.addoption("--api", type=Path, help="the folder with rustdoc's JSON of today's crates")


@dataclass
class Version:
    sources: Path
    site: Path
    api: Path

    def start(self, *arguments, on_gpu=False, **variables):
        """Python with this version's package, and with no settings but `variables`."""
        prefix = [ROOT / "scripts/virtual-gpu", "gfx942"] if on_gpu else []
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("LONGSHORE_")}
        environment = inherited | {"PYTHONPATH": str(self.site)} | variables
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen([*prefix, sys.executable, *arguments], env=environment, text=True, **pipes)

    def attempt(self, *arguments, **options):
        """The exit status, standard output and standard error."""
        process = self.start(*arguments, **options)
        out, error = process.communicate()
        return process.returncode, out, error

    def python(self, *arguments, **options):
        status, out, error = self.attempt(*arguments, **options)
        assert status == 0, out + error
        return out

    def command(self, *words, **options):
        return self.python("-m", "longshore", *words, **options)


@pytest.fixture(scope="session")
def release(pytestconfig):
    folder = pytestconfig.getoption("release")
    return Version(folder / "sources", folder / "site", folder / "api")


@pytest.fixture(scope="session")
def today(pytestconfig):
    return Version(ROOT, pytestconfig.getoption("site"), pytestconfig.getoption("api"))
