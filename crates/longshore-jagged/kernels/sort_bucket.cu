// Finds each key's bucket, and takes a place in it.

#include "tile.cuh"
#include "unique.cuh"
#include "sort.cuh"

constexpr u32 MOST_STAGED = 4096;

// The first steps of a binary search would otherwise all fall in one bank.
LS_DEVICE u32 skewed(u32 entry) { return entry + entry / 16 + entry / 256; }

LS_KERNEL(sort_bucket, SortArgs, THREADS) {
  const u32 items = items_at(args, args.level), splitters = items / SAMPLED;
  if (blockIdx.x * u64(THREADS) >= items) return;

  // The lanes search for unrelated keys, which shared memory serves far faster than a cache does.
  __shared__ u64 staged[MOST_STAGED + MOST_STAGED / 16 + MOST_STAGED / 256];
  const u32 stride = splitters / (MOST_STAGED + 1) + 1, count = splitters / stride;
  for (u32 s = threadIdx.x; s < count; s += THREADS) staged[skewed(s)] = args.splitters[(s + 1) * stride - 1];
  __syncthreads();

  for (u64 i = ls::grid_thread(); i < items; i += ls::grid_threads()) {
    const u64 key = key_of(args, u32(i));
    const u32 first = stride * partition_point(0, count, [&](u32 s) { return staged[skewed(s)] <= key; });
    const u32 bucket = bucket_of(args, splitters, key, first, lesser(first + stride - 1, splitters));
    args.buckets[i] = bucket;
    args.places[i] = atomicAdd(args.starts + bucket, 1u);
  }
}
