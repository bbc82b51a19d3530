import importlib
import os

import pytest
import torch
import torch.distributed as dist
from test_jagged import RESULTS, lists
from test_manual import blocks
from test_torch_ops import arguments, assert_claims_no_gradient, on_each_device

from longshore import jagged
from longshore.integrations import torchrec as integration

torchrec = importlib.import_module("torchrec") if os.environ.get("CI") else pytest.importorskip("torchrec")

embedding, mc_modules = (
    importlib.import_module(f"torchrec.distributed.{name}") for name in ("embedding", "mc_modules")
)

RANKS, SAMPLES, CPU = 2, 16, torch.device("cpu")
TABLES = {"goods": (50, ["viewed", "bought"]), "shops": (9, ["shop"])}


@pytest.fixture
def enabled():
    integration.enable()
    yield
    integration.disable()


def test_enabling_can_be_repeated_and_undone():
    def registrations():
        collisions = mc_modules.ShardedManagedCollisionCollection
        functions = [embedding.construct_jagged_tensors, collisions._dedup_indices]
        return functions + [torch._C._dispatch_dump(f"fbgemm::{name}") for name in arguments("cpu")]

    before = registrations()
    for _ in range(2):
        integration.enable()
        integration.enable()
        assert lists(torch.ops.fbgemm.jagged_unique_indices(*arguments("cpu")["jagged_unique_indices"])) == RESULTS
        with pytest.raises(IndexError, match="reverse: entry 0 is 7"):
            torch.ops.fbgemm.jagged_acc_weights_and_counts(torch.ones(1), torch.tensor([7]), 1)
        integration.disable()
        assert registrations() == before


def test_a_torchrec_that_does_not_fit_keeps_its_own_code_and_a_warning_says_so(monkeypatch):
    def renamed(embeddings, inverse):
        pass

    monkeypatch.setattr(embedding, "construct_jagged_tensors", renamed)
    try:
        with pytest.warns(UserWarning, match="leaves the expansion of rows .* has no parameter reverse_indices"):
            integration.enable()
        assert embedding.construct_jagged_tensors is renamed
        assert lists(torch.ops.fbgemm.jagged_unique_indices(*arguments("cpu")["jagged_unique_indices"])) == RESULTS
    finally:
        integration.disable()


def configs():
    return [
        torchrec.EmbeddingConfig(name=name, num_embeddings=rows, embedding_dim=4, feature_names=features)
        for name, (rows, features) in TABLES.items()
    ]


@on_each_device
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("sizes", "lengths", "dealt"),
    [(None, [3, 0, 1, 4, 1, 1], [1, 1, 2, 1, 1, 0]), ([[1], [4], [1]], [3, 0, 1, 4, 0, 2], [2, 1, 1, 1, 0, 1])],
)
def test_a_keyed_jagged_tensor_comes_back_with_each_id_under_its_own_feature(device, dtype, sizes, lengths, dealt):
    ids, keys = torch.tensor([40, 7, 40, 1, 7, 2, 3, 1, 7, 7], dtype=dtype), ["viewed", "bought", "shop"]
    batch = torchrec.KeyedJaggedTensor(keys, ids, lengths=torch.tensor(lengths).int(), stride_per_key_per_rank=sizes)
    batch = batch.to(torch.device(device))
    for tables, bought in [(None, [1, 2, 3, 7]), (configs(), [1, 2, 3])]:
        found, reverse = integration.deduplicate(batch, tables)
        assert [found[key].values().tolist() for key in keys] == [[7, 40], bought, [7]]
        assert torch.equal(found.values()[reverse], batch.values()) and found.stride_per_key() == batch.stride_per_key()
    assert found.lengths().tolist() == dealt


def test_the_manuals_code_looks_up_a_keyed_jagged_tensor():
    collection, keys = torchrec.EmbeddingCollection(configs()), ["viewed", "bought", "shop"]
    features = torchrec.KeyedJaggedTensor(keys, torch.tensor([7, 7, 3, 7, 7]), lengths=torch.tensor([2, 2, 1]))
    names = {"features": features, "collection": collection, "jagged": jagged, "torch": torch}
    exec(blocks("docs/dedup.md", "py")[1], names)
    assert torch.equal(names["rows"], torch.cat([collection(features)[key].values() for key in keys]))


def test_a_keyed_jagged_tensor_is_deduplicated_under_the_compiler():
    features = torchrec.KeyedJaggedTensor(["viewed", "shop"], torch.tensor([7, 7, 3]), lengths=torch.tensor([2, 1]))
    found, reverse = torch.compile(integration.deduplicate, backend="aot_eager")(features, configs())
    assert lists([found.values(), reverse]) == [[7, 3], [0, 0, 1]]


def test_keyed_jagged_tensors_of_nothing_and_of_unknown_features():
    nothing = torch.zeros(0, dtype=torch.int64)
    for keys in [], ["viewed", "bought"]:
        found, reverse = integration.deduplicate(torchrec.KeyedJaggedTensor(keys, nothing, lengths=nothing), configs())
        assert found.keys() == keys and lists([found.values(), found.lengths(), reverse]) == [[], [], []]
    with pytest.raises(ValueError, match="tables: none has the feature 'liked'"):
        integration.deduplicate(torchrec.KeyedJaggedTensor(["liked"], nothing, lengths=nothing), configs())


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

    torch.manual_seed(0)
    module, ranks = torchrec.EmbeddingCollection(configs(), device=CPU), dist.get_world_size()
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


def check_managed_collision(rank):
    """Two features of one table, with 2 ids and 10."""
    from torchrec.distributed.embedding import EmbeddingCollectionSharder
    from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
    from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
    from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
    from torchrec.modules.mc_modules import LFU_EvictionPolicy, ManagedCollisionCollection, MCHManagedCollisionModule

    configs = [
        torchrec.EmbeddingConfig(name="goods", num_embeddings=64, embedding_dim=4, feature_names=["few", "many"])
    ]
    mapper = MCHManagedCollisionModule(64, CPU, LFU_EvictionPolicy(), eviction_interval=1, input_hash_size=4000)
    module = ManagedCollisionEmbeddingCollection(
        torchrec.EmbeddingCollection(configs, device=CPU), ManagedCollisionCollection({"goods": mapper}, configs), True
    )
    sharder = ManagedCollisionEmbeddingCollectionSharder(EmbeddingCollectionSharder(use_index_dedup=True))
    by_rows = {"goods": row_wise(compute_kernel="fused")}
    plan = construct_module_sharding_plan(
        module, by_rows, sharder, local_size=RANKS, world_size=RANKS, device_type="cpu"
    )
    sharded = sharder.shard(module, plan, torchrec.distributed.ShardingEnv.from_process_group(dist.group.WORLD), CPU)

    few, many = [901, 900], [10, 11, 12, 13, 14, 15, 16, 17, 10, 900]
    batch = torchrec.KeyedJaggedTensor(["few", "many"], torch.tensor(few + many), lengths=torch.tensor([1, 1, 5, 5]))
    (arrived,) = sharded.input_dist(sharded.create_context(), batch).wait().wait()
    by_rank = [None] * RANKS
    dist.all_gather_object(by_rank, {feature: ids.values().tolist() for feature, ids in arrived.to_dict().items()})
    assert {id for ids in by_rank for id in ids["few"]} == set(few)
    assert {id for ids in by_rank for id in ids["many"]} == set(many) - set(few)

    embeddings, _ = sharded(batch)
    rows = torch.cat([embeddings[feature].values() for feature in ("few", "many")])
    assert torch.equal((rows[:, None] == rows).all(2), batch.values()[:, None] == batch.values())


def compare_on_one_rank(rank, rendezvous):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    expected = train(rank, dedup=False)
    with pytest.raises(NotImplementedError, match="jagged_unique_indices"):  # FBGEMM has no CPU kernel.
        train(rank, dedup=True)
    integration.enable()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.testing.assert_close(train(rank, dedup=True), expected)
    assert {"longshore::expand", "longshore::sum_rows"} <= {event.name for event in profile.events()}
    check_managed_collision(rank)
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
