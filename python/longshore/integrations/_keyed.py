"""The dedup of TorchRec's `KeyedJaggedTensor`, which leaves each id under a feature that sent it."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from longshore import jagged


def deduplicate(features: Any, tables: Iterable[Any] | None = None) -> tuple[Any, Any]:
    """Returns a `KeyedJaggedTensor` without the repeated ids of `features`, and `reverse`, each id's place in it.

    It has the same keys and batch sizes, and no weights or inverse indices. Each feature's ids are dealt evenly to its
    samples, so look them up as sequences and give the rows to `jagged.expand`. It waits for the GPU.

    Args:
        features: Its features may differ in batch size.
        tables: `EmbeddingConfig`s. Neighbouring features of one table keep an id once, under the first that has it.
            Without them each feature stands alone, and may have ids up to 2^63 over the number of features.
    """
    keys, ids, batch_sizes = features.keys(), features.values(), features.stride_per_key()
    if not keys:
        return _like(features, ids, features.lengths()), ids.long()
    runs = _runs(keys, tables)
    shares = len(runs) < len(keys)
    bases, groups = _table_arrays(runs, ids.device)
    lengths, _, unique, reverse, *owners = jagged.unique_indices(
        bases, groups, features.offsets(), ids, return_features=shares, batch_sizes=batch_sizes
    )
    found = _like(features, unique, lengths)
    return regroup(found, reverse, *owners) if shares else (found, reverse)


def regroup(found: Any, reverse: Any, owners: Any) -> tuple[Any, Any]:
    """Moves each unique id under its owner. A dedup deals a table's ids to all its features, whichever sent them."""
    lengths, device = found.lengths(), reverse.device
    owners, order = owners.sort(stable=True)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
    counts = torch.searchsorted(owners, torch.arange(len(found.keys()) + 1, device=device, dtype=owners.dtype)).diff()

    # From here on, by sample.
    sizes = torch.tensor(found.stride_per_key(), device=device)
    feature = torch.repeat_interleave(sizes, output_size=len(lengths))
    number = torch.arange(len(lengths), device=device) - (sizes.cumsum(0) - sizes)[feature]
    dealt = (counts[feature] + sizes[feature] - 1 - number) // sizes[feature]

    weights = found.weights_or_none()
    weights = None if weights is None else weights[order]
    return _like(found, found.values()[order], dealt.to(lengths.dtype), weights), places[reverse]


def _like(features: Any, values: Any, lengths: Any, weights: Any = None) -> Any:
    from torchrec import KeyedJaggedTensor

    if features.variable_stride_per_key():
        sizes = {"stride_per_key_per_rank": features.stride_per_key_per_rank()}
    else:
        sizes = {"stride": features.stride()}
    return KeyedJaggedTensor(features.keys(), values, weights, lengths, **sizes)


def _runs(keys: Sequence[str], tables: Iterable[Any] | None) -> tuple[tuple[int, int], ...]:
    """Each run of neighbouring features that have the same tables: how many they are, and how many rows those have."""
    if tables is None:
        return ((1, (2**63 - 1) // len(keys)),) * len(keys)
    rows: dict[str, dict[str, int]] = {key: {} for key in keys}
    for table in tables:
        for feature in table.feature_names or [table.name]:
            rows.get(feature, {})[table.name] = table.num_embeddings
    if missing := [key for key in keys if not rows[key]]:
        raise ValueError(f"tables: none has the feature {missing[0]!r}")
    return tuple((len(list(run)), max(sizes.values())) for sizes, run in itertools.groupby(keys, rows.__getitem__))


@functools.lru_cache(maxsize=64)
def _table_arrays(runs: tuple[tuple[int, int], ...], device: Any) -> tuple[Any, ...]:
    """`hash_size_cumsum` and `hash_size_offsets`, with a group for each run."""
    sizes = [(0, 0)]
    for features, rows in runs:
        sizes += [(0, 0)] * (features - 1) + [(rows, features)]
    return tuple(torch.tensor(list(itertools.accumulate(column)), device=device) for column in zip(*sizes, strict=True))
