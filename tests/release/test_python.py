"""A Python program that was written against the release still works."""

import json
import re
import subprocess
from importlib import metadata

import pytest
import python_api
import torch


@pytest.fixture(scope="module")
def released(release):
    engines = subprocess.check_output(release.sources / "scripts/engines", text=True).strip()
    out = release.python(python_api.__file__, PYTHONPATH=f"{release.site}:{engines}")
    return json.loads(out.splitlines()[-1])  # vLLM logs to standard output.


def changes(old, new):
    """What keeps a call that bound to the `old` parameters from meaning the same with the `new`."""
    if isinstance(old, str) or isinstance(new, str):
        if old not in (new, python_api.IMPLICIT):
            yield f"it was {old}" if isinstance(old, str) else f"it is now {new}"
        return
    today = {name: (position, kind, default) for position, (name, kind, default) in enumerate(new)}
    for position, (name, kind, default) in enumerate(old):
        if name[0] == "_":
            continue
        if name not in today:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = today[name]
        if new_kind != kind or (kind.startswith("POSITIONAL") and new_position != position):
            yield f"{name} has moved"
        if default not in (None, new_default):
            yield f"the default of {name} was {default}, and is {new_default or 'gone'}"
    for name in sorted(today.keys() - {name for name, _, _ in old}):
        _, kind, default = today[name]
        if not (kind.startswith("VAR") or (default and (kind == "KEYWORD_ONLY" or name[0] == "_"))):
            yield f"{name} is new, so it must be keyword-only and have a default"


def test_every_name_takes_the_calls_that_it_took(release, released):
    promised = re.findall(r"^[\w.]+", (release.sources / "tests/python/public_names.txt").read_text(), re.MULTILINE)
    assert {*promised, "longshore.integrations.vllm.LongshoreSpec"} <= released["names"].keys()
    faults = []
    for path, old in released["names"].items():
        try:
            faults += [f"{path}: {change}" for change in changes(old, python_api.parameters(path))]
        except (ImportError, AttributeError) as cause:
            faults.append(f"{path} is gone: {cause}")
    assert not faults, "\n".join(faults)


def test_every_torch_operator_takes_the_calls_that_it_took(released):
    schemas = [torch._C.parse_schema(text) for text in python_api.operators()]
    assert released["operators"]
    for old in released["operators"]:
        assert any(new.is_backward_compatible_with(torch._C.parse_schema(old)) for new in schemas), old


def test_every_entry_point_loads(released):
    assert released["entry_points"]
    for group, name in released["entry_points"]:
        assert callable(metadata.distribution("longshore").entry_points.select(group=group)[name].load())


def test_the_manuals_code_runs(release, today):
    today.python("-m", "pytest", "-q", "--tb=short", release.sources / "tests/python/test_manual.py")


def test_the_examples_run(release, today):
    examples = sorted(release.sources.glob("examples/*.py"))
    assert examples
    for example in examples:
        options = ["--random-weights"] if "--random-weights" in example.read_text() else []
        today.python(example, *options, HF_HUB_OFFLINE="1")
