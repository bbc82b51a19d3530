import pytest
import torch
from test_jagged import EXAMPLE, RESULTS, lists

import longshore.torch_ops  # noqa: F401

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def arguments(device, dtype=torch.int64):
    arrays = [torch.tensor(values, dtype=dtype, device=device) for values in EXAMPLE]
    return {
        "jagged_unique_indices": tuple(arrays),
        "jagged_hash_size_cumsum": (*arrays[2:], 2),
        "jagged_acc_weights_and_counts": (torch.ones(8, device=device), torch.tensor(RESULTS[3], device=device), 5),
    }


@on_each_device
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_opcheck(device, dtype):
    for name, values in arguments(device, dtype).items():
        torch.library.opcheck(getattr(torch.ops.longshore, name), values)


def assert_claims_no_gradient(operator, device):
    weights, reverse, unique = arguments(device)["jagged_acc_weights_and_counts"]
    weights.requires_grad_()

    def totals(weights):
        return operator(weights * 2, reverse, unique)

    for function in totals, torch.compile(totals, fullgraph=True, backend="aot_eager"):
        found = function(weights)
        assert found[:, 0].tolist() == [2, 4, 4, 2, 4] and not found.requires_grad


@on_each_device
def test_the_totals_claim_no_gradient(device):
    assert_claims_no_gradient(torch.ops.longshore.jagged_acc_weights_and_counts, device)


@on_each_device
def test_all_three_compile_into_one_graph(device):
    def mean_weights(offsets, indices, weights):
        tables = torch.ops.longshore.jagged_hash_size_cumsum(offsets, indices, 2)
        _, _, unique, reverse = torch.ops.longshore.jagged_unique_indices(*tables, offsets, indices)
        totals = torch.ops.longshore.jagged_acc_weights_and_counts(weights, reverse, unique.shape[0])
        return unique, totals[:, 0] / totals[:, 1]

    compiled = torch.compile(mean_weights, fullgraph=True)
    offsets, indices = arguments(device)["jagged_unique_indices"][2:]
    weights = torch.arange(8.0, device=device)
    assert lists(compiled(offsets, indices, weights)) == [[3, 7, 1, 3, 9, 4], [1, 1, 5, 3, 4, 6.5]]
    assert lists(compiled(offsets, indices * 0, weights)) == [[0, 0, 0], [1, 4, 6.5]]
