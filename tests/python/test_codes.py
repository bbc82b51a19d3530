import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from longshore import kv

ERRORS = {"lossy8": 0.006, "lossy5": 0.05, "lossy4": 0.095}
EIGHT_BITS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


def error(original, found):
    return float((original.float() - found.float()).norm() / original.float().norm())


def round_trip(layers, **options):
    """The first half of the slots, into the second."""
    half = len(layers[0][0]) // 2
    with kv.HostPool(layers, half, **options) as pool:
        pool.save(range(half), range(half))
        pool.load(range(half, 2 * half), range(half)).synchronize()


@pytest.mark.parametrize(
    ("codec", "dtype"),
    [(codec, dtype) for codec in ERRORS for dtype in (torch.bfloat16, torch.float16)]
    + [("lossy4", dtype) for dtype in EIGHT_BITS],
)
def test_a_tensors_own_type_is_coded(device, codec, dtype, carrier):
    keys, values = (torch.randn(64, 4, head, device=device).to(dtype) for head in (96, 80))
    round_trip([(keys, values)], codec=codec, page_slots=16)
    for buffer in (keys, values):
        assert 0.7 * ERRORS[codec] < error(buffer[:32], buffer[32:]) < 1.1 * ERRORS[codec]


@pytest.mark.filterwarnings("error")
def test_exact_gives_back_every_bit_and_grows_only_for_values_that_do_not_shrink(device, carrier):
    layers = [tuple(torch.randn(2, 1024, 8, head, device=device).bfloat16()) for head in (80, 128)]
    buffers, options = [buffer.view(torch.int16) for layer in layers for buffer in layer], {"codec": "exact"}
    plain_bytes = sum(buffer[:512].nbytes for buffer in buffers)
    assert kv.HostPool.slots_for(layers, plain_bytes, **options) >= 1.4 * 512
    with kv.HostPool(layers, 512, 16, **options) as pool:
        for least, most in ((0.7, 1 / 1.4), (1, 1.25)):
            pool.save(range(512), range(512))
            pool.load(range(512, 1024), range(512))
            assert all(torch.equal(buffer[:512], buffer[512:]) for buffer in buffers)
            assert least < pool.nbytes / plain_bytes < most
            for buffer in buffers:
                buffer.view(torch.uint8).random_()


def test_exact_leaves_other_types_plain_with_a_warning():
    keys = torch.randn(8, 128).half()
    with pytest.warns(UserWarning, match=r"exact: 1 of 1 buffers will not be coded; .* holds float16, not bfloat16"):
        round_trip([(keys,)], codec="exact")
    assert torch.equal(keys[:4], keys[4:])


def test_numpy_and_torch_lose_the_same(rng):
    array = rng.normal(size=(8, 2, 64)).astype(ml_dtypes.bfloat16)
    tensor = torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    for buffer in (array, tensor):
        round_trip([(buffer,)], codec="lossy5")
    assert_array_equal(array.view(np.int16), tensor.view(torch.int16).numpy())
    assert 0 < error(tensor[:4], tensor[4:]) < 0.06


@pytest.mark.filterwarnings("error")
def test_fields_say_what_may_change(device):
    latent, rotary = torch.randn(16, 512).to(torch.float8_e4m3fn), torch.randn(16, 64).bfloat16()
    rows = torch.cat([latent.view(torch.uint8), torch.randn(16, 4).view(torch.uint8), rotary.view(torch.uint8)], 1)
    rows, (state, keys) = rows.to(device), torch.randn(2, 16, 128, device=device).bfloat16()
    fields = [("512 float8_e4m3fn,16  bytes, 64 bfloat16 ", "bytes"), None]
    round_trip([(rows, state), (keys,)], codec="lossy5", fields=fields)

    assert torch.equal(rows[:8, 512:528], rows[8:, 512:528])
    assert torch.equal(state[:8], state[8:])
    for values in (rows[:, :512].view(latent.dtype), rows[:, 528:].view(rotary.dtype), keys):
        assert 0.03 < error(values[:8], values[8:]) < 0.06


@pytest.mark.parametrize(
    ("make", "codec", "cause"),
    [
        (lambda x: x, "lossy4", "holds float32"),
        (lambda x: x.to(torch.float8_e5m2), "lossy8", "holds float8_e5m2, which is as small already"),
        (lambda x: x.half()[:, :8], "lossy4", "has fewer than 16 values in a head"),
        (lambda x: x.half()[:, 1:65], "lossy4", "has heads that are not aligned to 16 bytes"),
        (lambda x: x.half()[:, ::2], "lossy4", "has gaps within its heads"),
    ],
)
def test_what_a_codec_cannot_take_stays_plain_with_a_warning(device, make, codec, cause):
    odd, keys = make(torch.randn(8, 128, device=device)), torch.randn(8, 64, device=device).half()
    with pytest.warns(UserWarning, match=rf"{codec}: 1 of 2 buffers will not be coded; layers\[0\]\[1\] {cause}"):
        round_trip([(keys, odd)], codec=codec)
    assert error(odd[:4], odd[4:]) == 0 < error(keys[:4], keys[4:])


def test_slots_for_fills_the_bytes():
    layers, options = [torch.zeros(4, 8, 128).bfloat16()] * 3, {"codec": "lossy4", "page_slots": 16}
    slots = kv.HostPool.slots_for(layers, 1 << 22, **options)
    assert kv.HostPool(layers, slots, **options).nbytes <= 1 << 22 < kv.HostPool(layers, slots + 1, **options).nbytes
    assert slots > 3.7 * kv.HostPool.slots_for(layers, 1 << 22, page_slots=16)


def test_a_shared_pool_needs_the_same_codec_and_fields(tmp_path):
    ours, theirs = torch.randn(2, 4, 128).bfloat16()
    with kv.HostPool([ours], 4, name=str(tmp_path), codec="lossy8") as pool:
        pool.save(range(4), range(4))
        with kv.HostPool([theirs], 4, name=str(tmp_path), codec="lossy8") as other:
            other.load(range(4), range(4))
        assert error(ours, theirs) < 0.01
        for options in ({"codec": "lossy5"}, {"codec": "lossy8", "fields": "128 float16"}, {}):
            with pytest.raises(ValueError, match="lossy8"):
                kv.HostPool([theirs], 4, name=str(tmp_path), **options)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"codec": "fp4"}, ValueError, 'codec: expected one of .*"lossy4", found "fp4"'),
        ({"codec": 4}, TypeError, "codec: expected a str or None"),
        ({"packed": True}, ValueError, "codec: a packed pool cannot have one"),
        ({"fields": "48 float16"}, ValueError, r"layers\[0\]\[0\]: .*do not divide a row of 128"),
        ({"fields": ["bytes"] * 2}, ValueError, "fields: it has 2 entries, but layers has 1"),
        ({"fields": [["bytes"]]}, ValueError, r"fields\[0\]: it has 1 entries, but layers\[0\] has 2"),
        ({"fields": [["bytes", 64]]}, TypeError, r"fields\[0\]: expected a str or None"),
        ({"fields": 64}, TypeError, "fields: expected a str, a list or None"),
    ],
)
def test_bad_options_are_refused_by_name(options, kind, message):
    with pytest.raises(kind, match=message):
        kv.HostPool([tuple(torch.zeros(2, 4, 64).half())], 4, **{"codec": "lossy4", **options})


def test_a_coded_pool_shows_no_rows():
    with pytest.raises(ValueError, match="a lossy4 pool has no host_layers"):
        _ = kv.HostPool([torch.zeros(4, 64).half()], 4, codec="lossy4").host_layers
