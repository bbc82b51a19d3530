"""The settings in the release's manual are still read."""

import re

import pytest

SMALL_JOB = "-m", "longshore", "bench", "kv", "--device", "cpu", "--case", "llama70b-tp8-p1", "--tokens", "2"


@pytest.fixture(scope="module")
def settings(release):
    """Each one's listed values."""
    rows = re.findall(r"^\| (`LONGSHORE_.*?) \| (.*?) \|", (release.sources / "docs/settings.md").read_text(), re.M)
    assert rows
    quoted = re.compile("`(.*?)`").findall
    return {name: quoted(values) for names, values in rows for name in quoted(names)}


def test_the_listed_values_are_accepted(settings, today):
    for name, values in settings.items():
        for value in values:
            today.python(*SMALL_JOB, **{name: value})


def test_a_variable_that_the_release_checked_is_still_checked(settings, release, today, tmp_path):
    def checked(version):
        return {name for name in settings if name in version.attempt(*SMALL_JOB, **{name: str(tmp_path)})[2]}

    released = checked(release)
    assert released and released - checked(today) == set()


def test_the_code_names_every_variable(settings, today):
    """For those that only an engine's plug-in reads, which the small job does not reach."""
    files = [*today.site.glob("longshore/**/*.py"), *today.sources.glob("crates/*/src/**/*.rs")]
    code = "".join(file.read_text() for file in files)
    assert [name for name in settings if f'"{name}"' not in code] == []


def test_the_vllm_spec_names_every_key(release, today):
    keys = re.findall(r"^\| `(\w+)` \|", (release.sources / "docs/vllm.md").read_text(), re.M)
    code = "".join(file.read_text() for file in today.site.glob("longshore/integrations/vllm/**/*.py"))
    assert keys and [key for key in keys if f'"{key}"' not in code] == []
