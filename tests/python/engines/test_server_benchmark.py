"""`benches/server.py`, against mocks of both servers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("aiohttp", reason="`scripts/engines` installs it")

HERE = Path(__file__).parent
SMALL = (
    "--gpu-tokens 2000 --context 256 --visits 60 --rounds 1 --fill 0.5 --fill 3 --prefix 256 --prefix 1024 --settle 0"
)


@pytest.fixture
def benchmark(tmp_path):
    for module in ("sglang/launch_server.py", "vllm/entrypoints/cli/main.py"):
        (tmp_path / module).parent.mkdir(parents=True)
        (tmp_path / module.split("/")[0] / "__init__.py").touch()
        shutil.copy(HERE / "mock_server.py", tmp_path / module)
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "hidden_size": 32}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **shape}))

    def run(engine, arguments):
        command = [sys.executable, HERE.parents[2] / "benches/server.py", engine, tmp_path]
        path = os.pathsep.join([str(tmp_path), *sys.path])
        environment = os.environ | {"PYTHONPATH": path, "TMPDIR": str(tmp_path)}
        return subprocess.run(
            [*command, *f"{SMALL} {arguments}".split()], env=environment, capture_output=True, text=True
        )

    return run


def rows(done, mode):
    """Its cells in each table that has it."""
    assert done.returncode == 0, done.stderr
    return [line.strip("| ").split(" | ")[1:] for line in done.stdout.splitlines() if line.startswith(f"| {mode} ")]


def hits(cells):
    return [float(cell.rstrip(")").split("(")[1]) for cell in cells]


@pytest.mark.parametrize(("engine", "arguments"), [("sglang", "--together"), ("vllm", "")])
def test_each_workload_meets_the_cache_that_it_means_to(benchmark, engine, arguments):
    done = benchmark(engine, arguments)
    for mode in ("own", "longshore"):
        logprobs, first_tokens, chat, rates = rows(done, mode)
        fitting, too_many = hits(chat)
        assert (logprobs, hits(first_tokens), rates) == (["equal"] * 2, [1, 1], ["4.0 / 2.0"] * 2)
        assert fitting == 1 and 0.1 < too_many < 0.5
    first_tokens, chat = rows(done, "none")
    assert hits(first_tokens) == [0, 0] and hits(chat)[0] < 0.5


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_wrong_bytes_from_the_host_are_seen(benchmark, engine):
    assert rows(benchmark(engine, "--mode longshore -- --damage"), "longshore")[0] == ["DIFFERENT"] * 2


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_codec_reaches_the_server_with_the_same_bytes_and_chats(benchmark, engine):
    logprobs, _, chat, _ = rows(benchmark(engine, "--mode lossy4"), "lossy4")
    assert (logprobs, hits(chat)) == (["different, as the code is lossy"] * 2, [1, 1])


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_restart_finds_the_first_servers_files_and_counts_their_bytes(benchmark, engine, tmp_path):
    done = benchmark(engine, f"--restart {tmp_path}/disk --mode own --mode lossy4")
    for mode, token_bytes in (("own", "128"), ("lossy4", "32")):
        logprobs, first_tokens, disk = rows(done, mode)
        assert (logprobs, hits(first_tokens), disk[1]) == (["equal"] * 2, [1, 1], token_bytes)
    assert not list((tmp_path / "disk").iterdir())


@pytest.mark.parametrize(("flag", "verdict"), [("--damage-disk", "DIFFERENT"), ("--forget-disk", "no disk hit")])
def test_a_restart_that_goes_wrong_is_seen(benchmark, tmp_path, flag, verdict):
    done = benchmark("sglang", f"--restart {tmp_path} --mode lossy4 -- {flag}")
    assert rows(done, "lossy4")[0] == [verdict] * 2


def test_the_engines_own_figures_do_not_pass_for_ours(benchmark):
    done = benchmark("sglang", "--mode longshore -- --plug-in-is-off")
    assert done.returncode == 1 and "Longshore carries nothing in this server" in done.stderr
