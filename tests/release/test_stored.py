"""What the release has stored is never misread."""

import json
import uuid

import pytest

# The one that saves keeps the pool until its input ends. Every other row is random bits, whose tiles are wide.
RANK = """
import sys, torch
from longshore import kv
role, name, option = sys.argv[1:]
torch.manual_seed(0)
rows, slots = torch.randn(2, 8, 1024).bfloat16().view(torch.int16), torch.arange(8)
rows[:, ::2].random_(-2**15, 2**15)
cache = rows if role == "save" else torch.zeros_like(rows)
options = {"packed": True} if option == "packed" else {"layout": option}
try:
    pool = kv.HostPool(list(cache.view(torch.bfloat16)), 8, name=name, **options)
except ValueError as error:
    print("refused" if "is in use" in str(error) else error)
    sys.exit()
getattr(pool, role)(slots, slots).synchronize()
print("right" if torch.equal(cache, rows) else "wrong", flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("option", ["page_first", "layer_first", "packed"])
def test_a_shared_pool_gives_back_every_bit_or_is_refused(release, today, option):
    name = str(uuid.uuid4())
    with release.start("-c", RANK, "save", name, option) as saver:
        assert saver.stdout.readline() == "right\n", saver.communicate()
        assert today.python("-c", RANK, "load", name, option).strip() in ("right", "refused")


def test_the_kernel_cache_is_used_as_it_is(release, today, tmp_path):
    def entries_after(version):
        report = json.loads(version.command("info", "--json", on_gpu=True, LONGSHORE_CACHE_DIR=str(tmp_path)))
        assert not any(device["problem"] for device in report["devices"])
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    old, new = entries_after(release), entries_after(today)
    assert old and old.items() <= new.items(), "an entry was taken for damaged"
    # A changed prelude rightly adds entries, but beside the others.
    assert {path.parent for path in new} == {path.parent for path in old}
