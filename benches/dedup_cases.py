"""The fixed batches of the dedup benchmark. Ids are Zipf ranks, spread over each table as hashed ids are."""

from typing import NamedTuple

import numpy as np

# MLPerf's DLRMv2 on Criteo 1TB: each table's rows, and its ids in a sample.
DLRM_ROWS = [40000000, 39060, 17295, 7424, 20265, 3, 7122, 1543, 63, 40000000, 3067956, 405282, 10]
DLRM_ROWS += [2209, 11938, 155, 4, 976, 14, 40000000, 40000000, 40000000, 590152, 12973, 108, 36]
DLRM_IDS = [3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1]
DLRM = [(rows, [ids]) for rows, ids in zip(DLRM_ROWS, DLRM_IDS, strict=True)]
RAW = [((1 << 60) - 1, [32])] * 8


class Case(NamedTuple):
    samples: int
    tables: list[tuple[int, list[int]]]  # rows, and the mean ids in a sample of each feature on the table
    ragged: bool = False  # whether lengths are uniform from 0 to twice the mean, or fixed
    ids: str = "zipf"


CASES = {
    "dlrm-256": Case(256, DLRM),
    "dlrm-2k": Case(2048, DLRM),
    "dlrm-8k": Case(8192, DLRM),
    "dlrm-64k": Case(65536, DLRM),
    "dlrm-8k-uniform": Case(8192, DLRM, ids="uniform"),
    "sequences": Case(1024, [(10_000_000, [2048, 1024, 512]), (1_000_000, [2048, 512]), (1000, [2048])], True),
    "long-rows": Case(2560, [(1_000_000, [4500])] * 2, True),
    "many-tables": Case(4096, [(10 ** (2 + t % 5), [1 + t % 3]) for t in range(1000)], True),
    "billion-rows": Case(8192, [(1_000_000_000, [32])] * 8, True),
    "raw-ids": Case(8192, RAW, True),
}

# Ids that would trip a naive hash table, bucket sort or atomic.
AWKWARD = {
    "equal-dense": Case(8192, [(40_000_000, [256])], ids="equal"),
    "distinct-dense": Case(8192, [(40_000_000, [256])], ids="distinct"),
    "equal-raw": Case(8192, [(1 << 62, [256])], ids="equal"),
    "distinct-raw": Case(8192, [(1 << 62, [256])], ids="distinct"),
    "multiples-raw": Case(8192, [(1 << 62, [256])], ids="multiples"),
    "clusters-raw": Case(8192, [(1 << 62, [256])], ids="clusters"),
}


def batch(name: str, seed: int = 0) -> tuple[np.ndarray, ...]:
    """`hash_size_cumsum, hash_size_offsets, offsets, indices` in int64, laid out as TorchRec does."""
    case, rng = (CASES | AWKWARD)[name], np.random.default_rng(seed)
    sizes, group_sizes, lengths, indices = [], [], [], []
    for rows, means in case.tables:
        sizes += [0] * (len(means) - 1) + [rows]
        group_sizes += [len(means)] + [0] * (len(means) - 1)
        for mean in means:
            lengths.append(rng.integers(0, 2 * mean + 1, case.samples) if case.ragged else np.full(case.samples, mean))
            indices.append(_ids(case.ids, rng, int(lengths[-1].sum()), rows))
    return _starts(sizes), _starts(group_sizes), _starts(np.concatenate(lengths)), np.concatenate(indices)


def _ids(kind: str, rng: np.random.Generator, count: int, rows: int) -> np.ndarray:
    match kind:
        case "uniform":
            return rng.integers(0, rows, count)
        case "equal":
            return np.full(count, rows // 3)
        case "distinct":
            return rng.permutation(count)
        case "multiples":
            return rng.permutation(count) << 32
        case "clusters":
            run, within = np.divmod(rng.permutation(count), 300)
            return run << 40 | within
    power = 1 - 1.1
    ranks = ((1 + rng.random(count) * ((rows + 1.0) ** power - 1)) ** (1 / power)).astype(np.uint64)
    return (((ranks * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(4)) % np.uint64(rows)).astype(np.int64)


def _starts(sizes: list[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
