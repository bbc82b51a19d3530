"""Looks up each distinct id of a jagged batch once, and gets the embeddings of every id. It needs torch, not a GPU."""

import torch

from longshore import jagged

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)

# Two features, "viewed" and "bought", share a table of items. The third has a table of shops.
ITEMS, SHOPS, SAMPLES = 100_000, 500, 1024
hash_size_cumsum = torch.tensor([0, 0, ITEMS, ITEMS + SHOPS], device=device)
hash_size_offsets = torch.tensor([0, 2, 2, 3], device=device)
rows = torch.randn(ITEMS + SHOPS, 16, device=device)

# Each sample has up to 20 ids in each feature, and a few ids are far more popular than the rest.
lengths = torch.randint(21, (3, SAMPLES), device=device)
offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
feature_of_id = torch.repeat_interleave(lengths.sum(1))
table_rows = torch.tensor([ITEMS, ITEMS, SHOPS], device=device)[feature_of_id]
indices = (table_rows ** torch.rand(len(table_rows), device=device)).long() - 1

_, _, unique, reverse, features = jagged.unique_indices(
    hash_size_cumsum, hash_size_offsets, offsets, indices, return_features=True
)
print(f"On {device}, {len(indices):,} ids need {len(unique):,} lookups.")

embeddings = jagged.expand(rows[hash_size_cumsum[features] + unique], reverse)
assert torch.equal(embeddings, rows[hash_size_cumsum[feature_of_id] + indices])
print("The embeddings are the same.")
