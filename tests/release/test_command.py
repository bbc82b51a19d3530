"""A script that ran the release's command, and read its JSON, still works."""

import json
import re

import pytest

MODEL = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}

# They run beside a virtual GPU, which fills in fields that the CPU leaves out or null.
LINES = [
    "info",
    "bench kv --device cpu --case llama70b-tp8-p1 --case deepseek-fp8-p64 --tokens 2 --layout page_first --sweep-quota",
    "bench kv --device gpu --model {model} --tp 2 --kv-dtype bf16 --page-tokens 4 --tokens 8 --layout layer_first"
    " --block-quota 2 --packed",
    "bench --device cpu dedup --case dlrm-256",
]


def usages(version, *words):
    """Each subcommand and flag in the help, and whether a value must follow it."""
    yield words, False
    text = version.command(*words, "-h")
    for short, long, value, about in re.findall(r"^ +(?:(-\w), )?(--[\w-]+)( <\w+>)?(.*)", text, re.MULTILINE):
        listed = re.search(r"\[possible values: (.*?)\]", about)
        for flag in filter(None, [short, long]):
            yield (*words, flag), bool(value)
            yield from (((*words, flag, choice), False) for choice in (listed[1].split(", ") if listed else []))
    for name in re.findall(r"^  (\w[\w-]*)  ", text, re.MULTILINE):
        if name != "help":
            yield from usages(version, *words, name)


def test_every_subcommand_and_flag_is_accepted(release, today):
    released = dict(usages(release))
    assert ("bench", "kv", "--kv-dtype", "fp8") in released, "the help was misread"
    faults = []
    for words, needs_value in released.items():
        # The words before --help are parsed, and nothing is run.
        status, _, error = today.attempt("-m", "longshore", *words, "--help")
        if not ("a value is required" in error if needs_value else status == 0):
            faults.append(f"longshore {' '.join(words)}: {error.splitlines()[0] if error else 'it takes no value'}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("operator", ["kv", "dedup"])
def test_every_built_in_case_is_known(release, today, operator):
    def cases(version):
        _, _, error = version.attempt("-m", "longshore", "bench", operator, "--case", "?")
        return set(re.search("the cases are (.*)", error)[1].split(", "))

    assert cases(release) - cases(today) == set()


def fields(value, path=""):
    """The path and type of everything in a JSON value. An array's entries share one path."""
    yield path, type(value).__name__
    if isinstance(value, dict):
        for key, member in value.items():
            yield from fields(member, f"{path}.{key}")
    elif isinstance(value, list):
        for entry in value:
            yield from fields(entry, f"{path}[]")


@pytest.mark.parametrize("line", LINES, ids=lambda line: " ".join(line.split()[:4]))
def test_every_json_field_keeps_its_type(release, today, line, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    words = [word.format(model=tmp_path) for word in line.split()]
    old, new = (set(fields(json.loads(version.command(*words, "--json", on_gpu=True)))) for version in (release, today))
    nullable = {(path, "NoneType") for path, _ in new}  # A field that was null may have gained a value.
    assert old - new - nullable == set()
