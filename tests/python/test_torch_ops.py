import subprocess
import sys

import numpy as np
import pytest
import torch
from test_jagged import EXAMPLE, RESULTS, lists

import longshore.torch_ops  # noqa: F401
from longshore import jagged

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


@on_each_device
def test_a_whole_lookup_compiles_into_one_graph_with_its_backward_pass(device):
    bases, groups, offsets, indices = arguments(device)["jagged_unique_indices"]

    def lookup(table, offsets, indices, sizes):
        _, _, unique, reverse, features = jagged.unique_indices(
            bases, groups, offsets, indices, return_features=True, batch_sizes=sizes
        )
        return jagged.expand(table[bases[features] + unique] * 2, reverse)

    compiled = torch.compile(lookup, fullgraph=True)
    for sizes, keys in [([2, 2, 2], [7, 3, 7, 3, 9, 1, 14, 14]), ([1, 5, 0], [7, 3, 7, 3, 9, 1, 4, 4])]:
        table = torch.arange(60.0, device=device).view(15, 4).requires_grad_()
        found, expected = compiled(table, offsets.int(), indices, sizes), table[keys] * 2
        gradients = [torch.autograd.grad(rows.square().sum(), table)[0] for rows in (found, expected)]
        assert torch.equal(found, expected) and torch.equal(*gradients)


@pytest.mark.parametrize("convert", [torch.tensor, np.array])
def test_the_dedup_still_works_where_the_graph_may_break(convert):
    compiled = torch.compile(lambda *arrays: jagged.unique_indices(*arrays), backend="aot_eager")
    assert lists(compiled(*map(convert, EXAMPLE))) == RESULTS


def test_compiled_calls_take_and_raise_what_eager_ones_do():
    bases, groups, offsets, indices = map(torch.tensor, EXAMPLE)
    reverse, weights, tables = torch.tensor([0, 2, 2]), torch.ones(3), (bases.numpy(), groups.numpy())

    def calls(indices, reverse):
        try:
            jagged.hash_size_cumsum(offsets, -indices, 2)
        except IndexError:
            return (
                jagged.unique_indices(*tables, offsets, indices)[2],
                jagged.acc_weights_and_counts(weights, reverse, reverse.max() + 1)[:, 1],
                jagged.sum_rows(weights[:, None], reverse, reverse.max() + 1)[:, 0],
            )

    assert lists(torch.compile(calls, backend="aot_eager")(indices, reverse)) == [RESULTS[2], [1, 0, 2], [1, 0, 2]]


def test_the_functions_compile_with_nothing_else_imported():
    script = f"""
import torch
from longshore import jagged
@torch.compile(fullgraph=True, backend="aot_eager")
def counts(bases, groups, offsets, indices):
    _, _, unique, reverse = jagged.unique_indices(bases, groups, offsets, indices)
    return jagged.sum_rows(torch.ones(len(indices), 1), reverse, unique.shape[0])
assert counts(*map(torch.tensor, {EXAMPLE}))[:, 0].tolist() == [1, 2, 2, 1, 2]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
