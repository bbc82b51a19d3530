"""`expand` and `sum_rows`, as torch's users meet them."""

import numpy as np
import pytest
import torch
from test_torch_ops import on_each_device
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from longshore import jagged

ROWS, IDS = 50, 3000
on_each_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


def whole(count, width, device="cpu", dtype=torch.float32):
    """Small whole numbers. Their sums are exact in float32 in any order, but not in 16 bits."""
    return torch.randint(-20, 100, (count, width), generator=torch.Generator().manual_seed(count)).to(device, dtype)


def skewed(device="cpu", ids=IDS, rows=ROWS):
    return (rows ** torch.rand(ids, generator=torch.Generator().manual_seed(ids))).long().to(device)


def summed(values, reverse, rows=ROWS):
    return (
        values.new_zeros((rows, values.shape[1]), dtype=torch.float64)
        .index_add_(0, reverse, values.double())
        .to(values)
    )


@on_each_device
@on_each_type
@pytest.mark.parametrize("width", [0, 1, 7, 128])
def test_results_are_torchs_but_rounded_once(device, dtype, width):
    rows, values, reverse = whole(ROWS, width, device, dtype), whole(IDS, width, device, dtype), skewed(device)
    for indices in reverse, reverse.int():
        torch.testing.assert_close(jagged.expand(rows, indices), rows[reverse], rtol=0, atol=0)
        torch.testing.assert_close(jagged.sum_rows(values, indices, ROWS), summed(values, reverse), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_numpy_arrays(dtype):
    dtype = pytest.importorskip("ml_dtypes").bfloat16 if dtype == "bfloat16" else dtype
    each = jagged.expand(np.array([[1, 3], [2, 4]], dtype).T, np.array([1, 0, 1]))
    sums = jagged.sum_rows(each, np.array([2, 0, 2]), 3)
    assert each.tolist() == [[3, 4], [1, 2], [3, 4]] and sums.tolist() == [[1, 2], [0, 0], [6, 8]]
    assert each.dtype == sums.dtype == dtype


@on_each_device
def test_any_strides_and_no_ids(device):
    values, reverse = whole(IDS, 8, device), skewed(device)
    for view in values[:, 1:6], values.T.contiguous().T, values[:1].expand(IDS, 8):
        assert torch.equal(jagged.expand(view, reverse), view[reverse])
        assert torch.equal(jagged.sum_rows(view, reverse, ROWS), summed(view, reverse))
    assert jagged.expand(values[:0], reverse[:0]).shape == (0, 8)
    assert jagged.sum_rows(values[:0], reverse[:0], 2).tolist() == [[0] * 8] * 2


@on_each_device
@on_each_type
def test_each_is_the_others_gradient_to_any_order(device, dtype):
    rows, values = (whole(count, 8, device, dtype).requires_grad_() for count in (ROWS, IDS))
    reverse = skewed(device)
    (first,) = torch.autograd.grad(jagged.expand(rows, reverse), rows, values, create_graph=True)
    assert torch.equal(first, summed(values, reverse))
    assert torch.equal(torch.autograd.grad(first, values, rows)[0], rows[reverse])
    jagged.expand(rows, reverse).sum().backward()  # Its gradient has no strides.
    assert torch.equal(rows.grad, summed(torch.ones_like(values), reverse))


def test_tangents_are_carried_forward():
    rows, reverse = whole(ROWS, 4), skewed()
    with forward_ad.dual_level():
        sums = jagged.sum_rows(jagged.expand(forward_ad.make_dual(rows * 0, rows), reverse), reverse, ROWS)
        assert torch.equal(forward_ad.unpack_dual(sums).tangent, summed(rows[reverse], reverse))


def test_a_reverse_that_changed_before_the_backward_pass_is_noticed():
    reverse = skewed()
    each = jagged.expand(whole(ROWS, 4).requires_grad_(), reverse)
    reverse.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        each.sum().backward()


@on_each_device
def test_opcheck(device):
    rows, reverse = whole(ROWS, 4, device).requires_grad_(), skewed(device, ROWS)
    torch.library.opcheck(torch.ops.longshore.expand, (rows, reverse))
    torch.library.opcheck(torch.ops.longshore.sum_rows, (rows, reverse, ROWS))


def test_a_trace_of_real_tensors_holds_the_call():
    rows, reverse = whole(ROWS, 4), skewed()
    traced = make_fx(lambda rows: jagged.expand(rows, reverse))(rows * 0)
    assert torch.equal(traced(rows), rows[reverse])


@on_each_device
def test_sums_are_the_same_in_every_run(device):
    reverse = skewed(device, 200_000)
    values = torch.rand(len(reverse), 16, device=device)
    first = jagged.sum_rows(values, reverse, ROWS)
    torch.testing.assert_close(first, summed(values, reverse), rtol=1e-5, atol=0)
    torch.use_deterministic_algorithms(True)
    try:
        assert all(torch.equal(jagged.sum_rows(values, reverse, ROWS), first) for _ in range(3))
    finally:
        torch.use_deterministic_algorithms(False)


def test_bad_input_is_named():
    rows, reverse = whole(3, 4), torch.tensor([0, 3, 1])
    for error, message, function, arguments in [
        (IndexError, "reverse: entry 1 is 3, but there are 3 rows", jagged.expand, (rows, reverse)),
        (IndexError, "reverse: entry 0 is -1, but there are 9 rows", jagged.sum_rows, (rows, reverse - 1, 9)),
        (ValueError, "rows: expected two dimensions", jagged.expand, (rows[0], reverse)),
        (ValueError, "rows: expected float32, float16 or bfloat16", jagged.expand, (rows.double(), reverse)),
        (ValueError, "rows: .* too many", jagged.expand, (rows[:1].expand(2**31, 4), reverse)),
        (ValueError, "values: it has 3 rows, but reverse has 2", jagged.sum_rows, (rows, reverse[:2], 9)),
        (ValueError, "num_unique: it must be at least 0", jagged.sum_rows, (rows, reverse, -1)),
        (TypeError, "reverse: expected a torch tensor", jagged.expand, (rows, [0])),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments)


@pytest.mark.gpu
def test_a_gpu_raises_an_entry_out_of_range_at_the_next_call():
    rows, good, bad = whole(3, 4, "cuda"), torch.tensor([0, 2, 0]).cuda(), torch.tensor([0, 3, 0]).cuda()
    for call, expected in [
        (lambda: jagged.expand(rows, bad), [rows[0], rows[0] * 0, rows[0]]),
        (lambda: jagged.sum_rows(rows, bad, 3), [rows[0] + rows[2], rows[0] * 0, rows[0] * 0]),
    ]:
        assert torch.equal(call(), torch.stack(expected))
        with pytest.raises(IndexError, match=r"in an earlier call on .*, entry 1 was outside the 3 rows"):
            jagged.expand(rows, good)
        assert torch.equal(jagged.expand(rows, good), rows[good])


@pytest.mark.gpu
def test_neither_waits_and_both_follow_their_stream():
    rows, final, side = whole(ROWS, 8, "cuda"), skewed("cuda"), torch.cuda.Stream()
    reverse = torch.zeros_like(final)
    for cycles in 1, 500_000_000:  # The first round loads the kernels, and leaves torch the memory.
        sums = None
        reverse.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(cycles)
            reverse.copy_(final)
        sums = jagged.sum_rows(jagged.expand(rows, reverse, stream=side), reverse, ROWS, stream=side)
    assert not side.query()
    side.synchronize()
    assert torch.equal(sums, summed(rows[final], final))


@pytest.mark.gpu
def test_a_graph_replays_a_padded_lookup_and_its_backward_pass():
    bases, groups, offsets = (torch.tensor(values).cuda() for values in ([0, ROWS + 1], [0, 1], [0, IDS]))
    table, values, ids = whole(ROWS + 1, 8, "cuda"), whole(IDS, 8, "cuda"), skewed("cuda")
    deduplicator, graph = jagged.Deduplicator(bases, groups, max_ids=IDS), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = deduplicator.enqueue(offsets, ids)
        rows = table[found.unique].requires_grad_()
        each = jagged.expand(rows, found.reverse)
        (gradient,) = torch.autograd.grad(each, rows, values)
    for most in ROWS, 7:
        ids.copy_(skewed("cuda", rows=most))
        graph.replay()
        assert torch.equal(each, table[ids]) and torch.equal(gradient, summed(values, found.reverse, IDS))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_trace_has_the_operators():
    def both(rows, reverse):
        return jagged.sum_rows(jagged.expand(rows, reverse), reverse, ROWS)

    rows, reverse = whole(ROWS, 4), skewed()
    assert torch.equal(torch.jit.trace(both, (rows, reverse))(2 * rows, reverse), both(2 * rows, reverse))


@pytest.mark.parametrize("operator", [jagged.expand, lambda values, reverse: jagged.sum_rows(values, reverse, 3)])
def test_reverse_is_checked_where_autograd_watches_too(operator):
    rows, reverse = whole(3, 4).requires_grad_(), np.array([0, 2, 2])[::-1]
    assert torch.equal(operator(rows, reverse), operator(rows.detach(), reverse))
    with pytest.raises(TypeError, match="reverse: expected"):
        operator(rows, [2, 2, 0])
    with pytest.raises(ValueError, match="reverse: it is on meta"):
        operator(rows, torch.tensor([2, 2, 0], device="meta"))
