import importlib
import os

import pytest
import torch
import torch.distributed as dist
from test_jagged import RESULTS, lists
from test_manual import blocks
from test_torch_ops import arguments, assert_claims_no_gradient, on_each_device

from longshore.integrations import torchrec as integration

torchrec = importlib.import_module("torchrec") if os.environ.get("CI") else pytest.importorskip("torchrec")

RANKS, SAMPLES, CPU = 2, 16, torch.device("cpu")
TABLES = {"goods": (50, ["viewed", "bought"]), "shops": (9, ["shop"])}


@pytest.fixture
def enabled():
    integration.enable()
    yield
    integration.disable()


def test_enabling_can_be_repeated_and_undone():
    def registrations():
        return [torch._C._dispatch_dump(f"fbgemm::{name}") for name in arguments("cpu")]

    before = registrations()
    for _ in range(2):
        integration.enable()
        integration.enable()
        assert lists(torch.ops.fbgemm.jagged_unique_indices(*arguments("cpu")["jagged_unique_indices"])) == RESULTS
        with pytest.raises(IndexError, match="reverse: entry 0 is 7"):
            torch.ops.fbgemm.jagged_acc_weights_and_counts(torch.ones(1), torch.tensor([7]), 1)
        integration.disable()
        assert registrations() == before


def test_the_manuals_code_enables_it():
    try:
        exec(blocks("docs/dedup.md", "py")[0], {})  # That tag keeps it from tests that have no TorchRec.
        with pytest.raises(IndexError, match="reverse: entry 0 is 7"):
            torch.ops.fbgemm.jagged_acc_weights_and_counts(torch.ones(1), torch.tensor([7]), 1)
    finally:
        integration.disable()


@on_each_device
def test_fbgemms_operators_get_fake_kernels(enabled, device):
    for name, values in arguments(device).items():
        torch.library.opcheck(getattr(torch.ops.fbgemm, name), values)

    def unique(*arrays):
        return torch.ops.fbgemm.jagged_unique_indices(*arrays)

    compiled = torch.compile(unique, fullgraph=True, backend="aot_eager")
    assert lists(compiled(*arguments(device)["jagged_unique_indices"])) == RESULTS


@on_each_device
def test_fbgemms_totals_claim_no_gradient(enabled, device):
    assert_claims_no_gradient(torch.ops.fbgemm.jagged_acc_weights_and_counts, device)


def train(rank, dedup, device=CPU):
    """Three steps of SGD. Returns each step's embeddings, and then this rank's rows of the tables."""
    from torchrec.distributed.embedding import EmbeddingCollectionSharder
    from torchrec.distributed.shard import shard
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise

    configs = [
        torchrec.EmbeddingConfig(name=name, num_embeddings=rows, embedding_dim=4, feature_names=features)
        for name, (rows, features) in TABLES.items()
    ]
    torch.manual_seed(0)
    module, ranks = torchrec.EmbeddingCollection(configs, device=CPU), dist.get_world_size()
    sharder = EmbeddingCollectionSharder(fused_params={"learning_rate": 0.1}, use_index_dedup=dedup)
    # On the CPU only FBGEMM's fused kernel looks up sequences.
    by_rows = {name: row_wise(compute_kernel="fused") for name in TABLES}
    plan = construct_module_sharding_plan(
        module, by_rows, sharder, local_size=ranks, world_size=ranks, device_type=device.type
    )
    sharded = shard(module, plan, device=device, sharder=sharder)

    torch.manual_seed(1 + rank)
    rows_of = {feature: rows for rows, features in TABLES.values() for feature in features}
    seen = []
    for _ in range(3):
        lengths = torch.randint(6, (len(rows_of), SAMPLES))
        ids = [torch.randint(rows, (int(n.sum()),)) for rows, n in zip(rows_of.values(), lengths, strict=True)]
        batch = torchrec.KeyedJaggedTensor(list(rows_of), torch.cat(ids), lengths=lengths.flatten())
        embeddings = sharded(batch.to(device))
        values = torch.cat([embeddings[feature].values() for feature in rows_of])
        values.sin().sum().backward()
        seen.append(values.detach())
    return seen + [table.local_shards()[0].tensor.clone() for table in sharded.state_dict().values()]


def compare_on_one_rank(rank, rendezvous):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    expected = train(rank, dedup=False)
    with pytest.raises(NotImplementedError, match="jagged_unique_indices"):  # FBGEMM has no CPU kernel.
        train(rank, dedup=True)
    integration.enable()
    torch.testing.assert_close(train(rank, dedup=True), expected)
    assert expected[-1].abs().max() > 1, "training should have moved the rows beyond where they start"
    dist.destroy_process_group()


def test_two_ranks_train_the_same_embeddings_with_dedup_as_without(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(compare_on_one_rank, (f"file://{tmp_path}/rendezvous",), nprocs=RANKS)


def compare_on_a_gpu(rank, rendezvous):
    gpu = torch.device("cuda", rank)
    dist.init_process_group("nccl", init_method=rendezvous, rank=rank, world_size=1)

    def train_and_say_who_deduplicated():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            results = train(rank, dedup=True, device=gpu)
        return results, "Longshore" if any("write_outputs" in event.name for event in profile.events()) else "FBGEMM"

    expected = train(rank, dedup=False, device=gpu)
    for switch, who in [(integration.enable, "Longshore"), (integration.disable, "FBGEMM")]:
        switch()
        results, found = train_and_say_who_deduplicated()
        assert found == who
        torch.testing.assert_close(results, expected)
    dist.destroy_process_group()


@pytest.mark.gpu
def test_a_gpu_trains_the_same_embeddings_with_either_dedup_as_without(tmp_path, monkeypatch):
    if not torch._C._dispatch_has_kernel_for_dispatch_key("fbgemm::jagged_unique_indices", "CUDA"):
        pytest.skip("it needs FBGEMM's GPU build")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(compare_on_a_gpu, (f"file://{tmp_path}/rendezvous",))
