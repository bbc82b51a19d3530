"""`PageFormat`, and pools in the caller's pages."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from longshore import kv, pinned_zeros

GOLDEN = json.loads((Path(__file__).parent / "data/pages-1.json").read_text())
FIELDS = [("80 bfloat16", "bytes")] * 2


def golden_cache():
    """Two layers of two slots."""
    values = ((torch.arange(320) * 37 % 101 - 50) / 16).bfloat16().view(2, 2, 80)
    return list(zip(values, torch.arange(12, dtype=torch.uint8).view(2, 2, 3), strict=True))


def sealed_page(codec):
    options = {"page_slots": 2, "codec": codec, "fields": FIELDS}
    form = kv.PageFormat(golden_cache(), **options)
    pages = pinned_zeros((1, form.nbytes), np.empty(0, np.uint8))
    with kv.HostPool(golden_cache(), 2, pages=pages, **options) as pool:
        pool.save([0, 1], [0, 1]).synchronize()
    form.seal(pages, [b"golden"])
    return form, pages[0]


@pytest.mark.parametrize(("name", "error"), [("plain", 0), ("lossy8", 0.01), ("lossy5", 0.07), ("lossy4", 0.12)])
def test_pages_of_format_1_are_still_written_and_read(name, error):
    codec, golden = None if name == "plain" else name, GOLDEN[name]
    form, page = sealed_page(codec)
    assert (form.identity, page.tobytes().hex()) == (golden["identity"], golden["page"])

    pages = torch.tensor([list(bytes.fromhex(golden["page"]))], dtype=torch.uint8)
    cache = [tuple(map(torch.zeros_like, layer)) for layer in golden_cache()]
    assert form.verify(pages, [b"golden"]) == [True]
    with kv.HostPool(cache, 2, page_slots=2, codec=codec, fields=FIELDS, pages=pages) as pool:
        pool.load([0, 1], [0, 1]).synchronize()
    for (values, plain), (expected, expected_plain) in zip(cache, golden_cache(), strict=True):
        assert (values - expected).norm() <= error * expected.norm() and torch.equal(plain, expected_plain)


def test_a_page_is_believed_only_in_its_own_format_though_others_have_as_many_bytes():
    def form(dtype=torch.bfloat16, shape=(2, 64), page_slots=2, **options):
        cache = [torch.zeros(4, *shape, dtype=dtype) for _ in range(2)]
        return kv.PageFormat(cache, page_slots=page_slots, **{"codec": "lossy4", **options})

    forms = [
        form(),
        form(torch.float16),
        form(shape=(128,)),
        form(shape=(4, 64), page_slots=1),
        form(fields="64 float16"),
    ]
    assert len({own.nbytes for own in forms}) == 1 and len({own.identity for own in forms}) == len(forms)
    page = np.ones(forms[0].nbytes, np.uint8)
    forms[0].seal([page], [b"key"])
    assert [own.verify([page], [b"key"]) for own in [*forms, form()]] == [[True], *[[False]] * 4, [True]]
    assert forms[0].verify([page, page, np.zeros_like(page)], [b"ke", b"", b""]) == [False] * 3


def test_a_plain_pool_in_every_other_row_of_an_array_shows_its_rows(place):
    rows = np.arange(6 * 5, dtype=np.float32).reshape(6, 5)
    cache = [place(rows)]
    memory = place.host(np.full((6, kv.PageFormat(cache, page_slots=2).nbytes), 7, np.uint8))
    with kv.HostPool(cache, 6, page_slots=2, pages=memory[1::2]) as pool:
        pool.save(range(6), range(6)).synchronize()
        assert np.array_equal(place.fetch(pool.host_layers[0]).reshape(6, 5), rows)
    assert (memory[::2] == 7).all()


@pytest.mark.parametrize("codec", [None, "lossy4"])
def test_a_pool_in_pages_exports_what_one_in_its_own_memory_does(codec):
    options = {"page_slots": 2, "codec": codec, "fields": FIELDS}
    page = sealed_page(codec)[1][None]
    with (
        kv.HostPool(golden_cache(), 2, **options) as own,
        kv.HostPool(golden_cache(), 2, pages=page, **options) as pool,
    ):
        own.save([0, 1], [0, 1]).synchronize()
        assert pool.export_slots([1, 0]) == own.export_slots([1, 0])


def read_only(array):
    array.flags.writeable = False
    return array


CACHE = [np.zeros((4, 8), np.int16)]


@pytest.mark.parametrize(
    ("page", "keys", "error", "words"),
    [
        (np.zeros(31, np.uint8), [b"", b""], ValueError, r"pages\[1\]: it has 31 bytes, but a page has 32"),
        (np.zeros(64, np.uint8)[::2], [b"", b""], ValueError, "must follow each other"),
        (np.zeros((1, 32), np.uint8), [b"", b""], ValueError, "1-dimensional"),
        (np.zeros(16, np.int16), [b"", b""], TypeError, "expected bytes, found int16"),
        (read_only(np.zeros(32, np.uint8)), [b"", b""], ValueError, "read-only"),
        (np.zeros(32, np.uint8), [b""], ValueError, "keys: there are 1, but 2 pages"),
        (np.zeros(32, np.uint8), [b"", "text"], TypeError, r"keys\[1\]: expected bytes"),
    ],
)
def test_a_bad_page_or_key_is_refused_before_any_is_sealed(page, keys, error, words):
    first = np.zeros(32, np.uint8)
    with pytest.raises(error, match=words):
        kv.PageFormat(CACHE).seal([first, page], keys)
    assert not first.any()


@pytest.mark.parametrize(
    ("pages", "options", "words"),
    [
        (np.zeros((4, 48), np.uint8), {}, "its rows have 48 bytes, but a page has 32"),
        (np.zeros((3, 32), np.uint8), {}, "4 slots need 4"),
        (np.zeros((0, 32), np.uint8), {}, "pages: "),
        (np.zeros((4, 32), np.uint8)[::-1], {}, "bytes apart"),
        (read_only(np.zeros((4, 32), np.uint8)), {}, "read-only"),
        (np.zeros((4, 32), np.uint8), {"packed": True}, "no page of it stands alone"),
        (np.zeros((4, 32), np.uint8), {"codec": "exact"}, "no page of it stands alone"),
    ],
)
def test_pages_that_do_not_fit_a_pool_are_refused(pages, options, words):
    with pytest.raises(ValueError, match=words):
        kv.HostPool(CACHE, 4, pages=pages, **options)
