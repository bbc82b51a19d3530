// Moves each key to its bucket. Scattered writes cost far more than scattered reads, so the key
// travels alone, and its owner notes where it went.

#include "tile.cuh"
#include "unique.cuh"
#include "sort.cuh"

LS_KERNEL(sort_scatter, SortArgs, THREADS) {
  const u32 items = items_at(args, args.level);
  for (u64 i = ls::grid_thread(); i < items; i += ls::grid_threads()) {
    const u32 to = args.starts[args.buckets[i]] + args.places[i];
    const u32 owner = args.level == 0 ? args.batch.owners[i] : 0;
    args.bucketed_keys[to] = key_of(args, u32(i));
    if (args.level == 0) args.batch.numbers[owner] = to;
  }
}
