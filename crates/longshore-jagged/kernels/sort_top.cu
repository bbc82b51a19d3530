// Sorts the few keys of the top level: a wave counts the keys that are smaller than its own few.

#include "tile.cuh"
#include "unique.cuh"
#include "sort.cuh"

constexpr u32 TOP_KEYS_PER_BLOCK = 32;

LS_KERNEL(sort_top, SortArgs, THREADS) {
  if (items_at(args, 0) == 0) return;
  for (u64 c = ls::grid_thread(); c < args.counter_count; c += ls::grid_threads()) {
    args.counters[c] = 0;
  }

  __shared__ u64 others[TILE];
  constexpr u32 OWN = TOP_KEYS_PER_BLOCK / (THREADS / ls::WAVE);
  const u32 items = items_at(args, args.level);
  for (u32 job = blockIdx.x; job * TOP_KEYS_PER_BLOCK < items; job += gridDim.x) {
    const u32 first = job * TOP_KEYS_PER_BLOCK + ls::wave() * OWN;
    u64 key[OWN];
    u32 smaller[OWN];
    UNROLLED for (u32 n = 0; n < OWN; ++n) key[n] = sample(args, lesser(first + n, items - 1)), smaller[n] = 0;

    for (u32 tile = 0; tile < tiles_of(items); ++tile) {
      u64 loaded[EACH];
      FOR_EACH(k) loaded[k] = sample(args, lesser(item(tile, k), items - 1));
      FOR_EACH(k) others[item(0, k)] = loaded[k];
      __syncthreads();
      const u32 staged = lesser(items - tile * TILE, TILE);
      for (u32 other = ls::lane(); other < staged; other += ls::WAVE) {
        UNROLLED for (u32 n = 0; n < OWN; ++n) smaller[n] += others[other] < key[n];
      }
      __syncthreads();
    }
    UNROLLED for (u32 n = 0; n < OWN; ++n) {
      const u32 place = ls::wave_sum(smaller[n]);
      if (first + n < items && ls::lane() == 0) args.sorted[place] = key[n];
    }
  }
}
