"""A Rust program that was written against the release still compiles."""

import json
import re
import shutil
import subprocess

import tomllib
from rust_api import Api, types

PROGRAM = """
[package]
name = "program"
edition = "2024"

[dependencies]
bytemuck = {{ version = "1", features = ["derive"] }}
{crates}

[workspace]
"""


def test_cargo_semver_checks_finds_no_break(release, today, tmp_path):
    api, faults = Api(release.api), []
    # The driver's crate is internal, but for what `longshore` re-exports.
    driver = api.crates["longshore_driver"]
    exported = [item["id"] for path, home, item in api.items() if home == "longshore_driver" and path.count("::") == 1]
    driver["index"][str(driver["root"])]["inner"]["module"]["items"] = exported
    for name, crate in api.crates.items():
        (tmp_path / name).write_text(json.dumps(crate))
        versions = "--baseline-rustdoc", tmp_path / name, "--current-rustdoc", today.api / f"{name}.json"
        # Left to the version numbers, it would let 0.2 break 0.1.
        command = "cargo", "semver-checks", "--release-type", "minor", *versions
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            faults.append(f"{name}:\n{done.stdout}{done.stderr}")
    assert exported and not faults, "\n".join(faults)


def test_every_path_leads_to_the_same_types(release, today):
    """cargo-semver-checks neither compares types nor follows a re-export into another crate."""
    old, new = ({path: types(item) for path, _, item in Api(version.api).items()} for version in (release, today))
    assert old["longshore::kv::HostPool::save"] and old["longshore::Version::major"], "the JSON was misread"
    gone = [f"{path} is gone" for path in old if path not in new]
    changed = [f"{path} has other types" for path in old if path in new and new[path] != old[path]]
    assert not gone + changed, "\n".join(gone + changed)


def test_the_examples_compile_and_the_crates_first_pages_run(release, today, tmp_path):
    names = [file.stem.replace("_", "-") for file in release.api.glob("*.json")]
    lines, pages = [], []
    for name in names:
        features = tomllib.loads((release.sources / "crates" / name / "Cargo.toml").read_text()).get("features", {})
        lines.append(f'{name} = {{ path = "{today.sources}/crates/{name}", features = {list(features)} }}')
        pages += re.findall("^//!.*\n", (release.sources / "crates" / name / "src/lib.rs").read_text(), re.MULTILINE)
    (tmp_path / "Cargo.toml").write_text(PROGRAM.format(crates="\n".join(lines)))
    (tmp_path / "src").mkdir()
    (tmp_path / "src/lib.rs").write_text("".join(pages))
    shutil.copytree(release.sources / "crates/longshore/examples", tmp_path / "examples", copy_function=shutil.copy)
    shutil.copy(today.sources / "Cargo.lock", tmp_path)
    target = today.sources / "target/check-release/program"
    done = subprocess.run(["cargo", "test", "-q", "--target-dir", target], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"ok\. [1-9]\d* passed", done.stdout)
