"""PrefixCache with a folder."""

import contextlib
import resource
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny_models import held, ids, keep, run, tiny

from longshore.integrations.transformers import PrefixCache

ROOM = 2 << 20


def sql(folder, statement):
    with contextlib.closing(sqlite3.connect(folder / "prefixes.sqlite")) as database, database:
        return database.execute(statement).fetchall()


def size(folder):
    return sum(file.stat().st_size for file in folder.iterdir())


@pytest.mark.parametrize("kind", ["full", "mixed"])
def test_a_later_cache_hits_with_the_same_bits(kind, tmp_path):
    folder = tmp_path / "it's new?mode=ro" / "file:x"
    for length in (50, 40, 100):  # A page is written, gets an earlier window, and grows.
        with PrefixCache(model := tiny(kind), ROOM, folder=folder) as prefixes:
            prefixes.store(ids(length), run(model, ids(length)))
            expected = prefixes.load(ids(length + 1))
    with PrefixCache(model := tiny(kind), ROOM // 2, folder=folder) as prefixes:
        for ours, theirs in zip(prefixes.load(ids(101)).layers, expected.layers, strict=True):
            assert torch.equal(ours.keys, theirs.keys) and torch.equal(ours.values, theirs.values)
        lengths = [held(prefixes, model, ids(length)) for length in (40, 50, 99)]
        assert lengths == [40, 50, 99 if kind == "full" else 50]


def test_a_model_gets_only_its_own_pages(tmp_path):
    def bf16(**settings):
        return tiny(dtype=torch.bfloat16, **settings)

    tuned, moved = bf16(), bf16()
    tuned.model.layers[0].mlp.up_proj.weight.data[17, 5] += 1
    moved.config.name_or_path = "elsewhere"
    others = [(tuned, None), (bf16(rms_norm_eps=0.1), None), (tiny(dtype=torch.float16), None), (bf16(), "lossy8")]
    for model, codec in [(bf16(), None), *others]:
        with PrefixCache(model, ROOM, folder=tmp_path, codec=codec) as prefixes:
            assert prefixes.load(ids(41)).get_seq_length() == 0
            keep(prefixes, model, ids(40))
    for model, codec in [(moved, None), *others]:
        with PrefixCache(model, ROOM, folder=tmp_path, codec=codec) as prefixes:
            assert prefixes.load(ids(41)).get_seq_length() == 40


def test_a_page_holds_nothing_of_an_earlier_prompt(tmp_path):
    model, pages = tiny("mixed"), []
    for earlier in (2, 3):
        with PrefixCache(model, ROOM, folder=tmp_path / str(earlier)) as prefixes:
            keep(prefixes, model, ids(10, earlier))
            keep(prefixes, model, ids(20))
        pages += sql(tmp_path / str(earlier), "SELECT * FROM pages WHERE length(tokens) = 160")
    assert len(pages) == 2 and pages[0] == pages[1]


def test_the_folder_keeps_within_its_size_and_drops_the_least_recently_used(tmp_path):
    model = tiny()
    with PrefixCache(model, ROOM, folder=tmp_path, folder_bytes=ROOM) as prefixes:
        for first in range(1, 30):
            keep(prefixes, model, ids(200, first))
            prefixes.load(ids(201, 1))
            assert prefixes.stats.folder_bytes == size(tmp_path) <= ROOM
        assert size(tmp_path) > 0.75 * ROOM
    with PrefixCache(model, ROOM, folder=tmp_path, folder_bytes=ROOM // 2) as prefixes:
        assert size(tmp_path) <= ROOM // 2
        assert [held(prefixes, model, ids(200, first)) for first in (1, 2, 24, 29)] == [200, 0, 0, 200]
        assert keep(prefixes, model, ids(2000, 40)) == 2000 and size(tmp_path) <= ROOM // 2
    with PrefixCache(model, ROOM, folder=tmp_path) as prefixes:
        assert 640 <= held(prefixes, model, ids(2000, 40)) < 2000


def test_two_caches_share_a_folder(tmp_path):
    model = tiny()
    with PrefixCache(model, ROOM, folder=tmp_path) as one, PrefixCache(model, ROOM, folder=tmp_path) as other:
        keep(one, model, ids(40))
        assert held(other, model, ids(40)) == 40
        chats = {one: ids(40) + ids(50, 2), other: ids(40) + ids(50, 3)}  # Both make the same page grow.
        for prefixes, chat in chats.items():
            keep(prefixes, model, chat)
        assert [held(prefixes, model, chat) for prefixes, chat in chats.items()] == [90, 90]
    with PrefixCache(model, ROOM, folder=tmp_path) as later:
        assert [held(later, model, chat) for chat in chats.values()] == [40, 90]


@pytest.mark.parametrize(
    "damage",
    [
        "data = CAST(substr(data, 1, 999) || 'damage' || substr(data, 1006) AS BLOB)",
        "data = substr(data, 1, 999)",
        "data = NULL",
        "tokens = substr(tokens, 1, 80)",
        "held = zeroblob(32)",
        "(seal, tokens, data) = (SELECT seal, tokens, data FROM pages WHERE rowid = 1)",
    ],
)
def test_a_damaged_page_is_a_miss_and_is_written_anew(damage, tmp_path, caplog):
    model = tiny()
    with PrefixCache(model, ROOM, folder=tmp_path) as prefixes:
        keep(prefixes, model, ids(90))
    sql(tmp_path, f"UPDATE pages SET {damage} WHERE rowid = 2")
    with PrefixCache(model, ROOM, folder=tmp_path) as prefixes:
        assert held(prefixes, model, ids(90)) == 32 and "dropping a damaged page" in caplog.text
        keep(prefixes, model, ids(90))
    with PrefixCache(model, ROOM, folder=tmp_path) as prefixes:
        assert held(prefixes, model, ids(90)) == 90


def test_an_index_that_names_a_missing_page_does_not_hang_eviction(tmp_path, caplog):
    model, file = tiny(), tmp_path / "prefixes.sqlite"
    with PrefixCache(model, ROOM, folder=tmp_path, folder_bytes=1 << 20) as prefixes:
        keep(prefixes, model, ids(20))
    ((key,),), ((root,),) = (
        sql(tmp_path, "SELECT key FROM uses"),
        sql(tmp_path, "SELECT rootpage FROM sqlite_master WHERE name = 'by_age'"),
    )
    data = bytearray(file.read_bytes())
    data[data.index(key, (root - 1) * 4096)] ^= 1
    file.write_bytes(data)
    with PrefixCache(model, ROOM, folder=tmp_path, folder_bytes=1 << 20) as prefixes:
        for seed in range(1, 5):
            keep(prefixes, model, ids(900, seed))
        assert held(prefixes, model, ids(900, 4)) == 900 and "index is damaged" in caplog.text


def test_a_file_that_is_not_ours_is_refused_and_left_alone(tmp_path):
    model, file = tiny(), tmp_path / "prefixes.sqlite"

    def refused(message):
        before = file.read_bytes()
        with pytest.raises((OSError, ValueError), match=f"^folder: .*{message}"):
            PrefixCache(model, ROOM, folder=tmp_path)
        assert file.read_bytes() == before
        file.unlink()

    file.write_text("a letter " * 100)
    refused("not a database")
    sql(tmp_path, "CREATE TABLE accounts (name)")
    refused("another program's database")
    PrefixCache(model, ROOM, folder=tmp_path).close()
    sql(tmp_path, "PRAGMA user_version = 2")
    refused("version 2 of the format")


def test_a_full_disk_costs_only_the_folders_hits(tmp_path, caplog):
    model, limits = tiny(), resource.getrlimit(resource.RLIMIT_FSIZE)
    with PrefixCache(model, ROOM, folder=tmp_path) as prefixes:
        cache = run(model, ids(900))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            stored = prefixes.store(ids(900), cache)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert stored == held(prefixes, model, ids(900)) == 900 and "going on without" in caplog.text
        prefixes.store(ids(900), cache)
    with PrefixCache(model, ROOM, folder=tmp_path) as prefixes:
        assert held(prefixes, model, ids(900)) == 900


def test_it_survives_a_sigkill_in_mid_write(tmp_path):
    script = f"""
import os, signal, sys
from tiny_models import ids, keep, tiny
from longshore.integrations.transformers import PrefixCache

prefixes, inserts = PrefixCache(model := tiny(), {ROOM}, folder=sys.argv[1]), []
keep(prefixes, model, ids(70, 1))

def die_before_the_third_commit(statement):
    inserts.extend([1] * statement.startswith("INSERT INTO pages"))
    if len(inserts) == 3 and statement == "COMMIT":
        os.kill(os.getpid(), signal.SIGKILL)

prefixes._folder._db.execute("PRAGMA cache_size = 1")  # So that part of the page has reached the file by then.
prefixes._folder._db.set_trace_callback(die_before_the_third_commit)
keep(prefixes, model, ids(200, 2))
"""
    script = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{script}"
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == -signal.SIGKILL
    with PrefixCache(model := tiny(), ROOM, folder=tmp_path) as prefixes:
        assert [held(prefixes, model, ids(200, first)) for first in (1, 2)] == [70, 64]
        keep(prefixes, model, ids(200, 2))
    assert sql(tmp_path, "PRAGMA integrity_check") == [("ok",)]
