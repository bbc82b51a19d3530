// Puts each key in its final place. At level 0 that gives its rank.

#include "tile.cuh"
#include "unique.cuh"
#include "sort.cuh"

LS_KERNEL(sort_place, SortArgs, THREADS) {
  const Args& batch = args.batch;
  const u32 items = items_at(args, args.level), splitters = items / SAMPLED;
  for (u64 i = ls::grid_thread(); i < items; i += ls::grid_threads()) {
    const u64 key = args.bucketed_keys[i];
    const u32 bucket = bucket_of(args, splitters, key, 0, splitters);
    const u32 begin = args.starts[bucket], end = args.starts[bucket + 1];
    u32 place = begin;
    for (u32 other = begin; other < end; ++other) place += args.bucketed_keys[other] < key;

    if (args.level > 0) {
      args.sorted[place] = key;
    } else {
      const u32 feature = feature_of_hashed(batch, place);
      const u32 rank = place + bits_before(batch, feature + 1);
      batch.out_unique[rank] = Index(key - u64(batch.bases[feature]));
      batch.ranks[i] = rank;
    }
  }
}
