// Puts each key in its final place. At level 0 that gives its rank.

#include "tile.cuh"
#include "unique.cuh"
#include "sort.cuh"

struct alignas(16) Pair {
  u64 first, second;
};

// Reads whole pairs. A key from before the bucket is smaller, and so makes up for the earlier start.
LS_DEVICE u32 place_of(const u64* keys, u32 begin, u32 end, u64 key) {
  u32 place = begin / 2 * 2;
  for (u32 p = begin / 2; p < end / 2; ++p) {
    const Pair pair = reinterpret_cast<const Pair*>(keys)[p];
    place += (pair.first < key) + (pair.second < key);
  }
  return place + (end % 2 && keys[end - 1] < key);
}

LS_KERNEL(sort_place, SortArgs, THREADS) {
  const Args& batch = args.batch;
  const u32 items = items_at(args, args.level), splitters = items / SAMPLED;
  for (u64 i = ls::grid_thread(); i < items; i += ls::grid_threads()) {
    const u64 key = args.bucketed_keys[i];
    const u32 bucket = bucket_of(args, splitters, key, 0, splitters);
    const u32 place = place_of(args.bucketed_keys, args.starts[bucket], args.starts[bucket + 1], key);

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
