// A sample sort of the unique hashed keys, which are all different.
//
// Sorted samples split the keys into intervals of about SAMPLED, whatever their distribution. Each
// interval is cut evenly into FINE buckets, and a key's place in its bucket is the number of smaller
// keys there. That is a few comparisons for well-spread keys, and an interval's worth at worst.
//
// Level 0 is the keys, level 1 their samples, and level 2 the samples of those. The top level is
// sorted by `sort_top`, and each one below by `sort_bucket`, `_scan`, `_scatter` and `_place`.

constexpr u32 FINE_BITS = 6, FINE = 1u << FINE_BITS;

struct SortArgs {
  Args batch;
  const u64* splitters;  // the level above, sorted
  u64* sorted;           // this level, unless it is level 0
  u32* starts;           // by bucket: its size, and after `sort_scan` its start
  u32* scan;
  u32* buckets;          // by item
  u32* places;           // by item: its place in its bucket
  u64* bucketed_keys;
  u32* counters;         // `starts` and `scan` of all levels, which `sort_top` clears
  u32 counter_count;
  u32 level;
};

LS_DEVICE u32 items_at(const SortArgs& args, u32 level) {
  u32 items = failed(args.batch) ? 0 : args.batch.state->hashed;
  while (level--) items /= SAMPLED;
  return items;
}

// The last feature of the table that the `h`th hashed id belongs to, before the sort and after.
LS_DEVICE u32 feature_of_hashed(const Args& batch, u32 h) {
  return range_of(batch.first_hashed, batch.feature_count, h);
}

// An item of level 1 or 2.
LS_DEVICE u64 sample(const SortArgs& args, u32 item) {
  return args.batch.samples[args.level == 1 ? item : sampled_in(args.batch, item)];
}

LS_DEVICE u64 key_of(const SortArgs& args, u32 item) {
  const Args& batch = args.batch;
  if (args.level > 0) return sample(args, item);
  const u32 feature = feature_of_hashed(batch, item);
  return u64(batch.bases[feature] + batch.out_unique[item + bits_before(batch, feature + 1)]);
}

// It never falls as the key rises. The key's interval is known to be from `first` to `last`.
LS_DEVICE u32 bucket_of(const SortArgs& args, u32 splitters, u64 key, u32 first, u32 last) {
  const u32 interval = partition_point(first, last, [&](u32 s) { return args.splitters[s] <= key; });
  const u64 low = interval > 0 ? args.splitters[interval - 1] : 0;
  const u64 high = interval < splitters ? args.splitters[interval]
                                        : u64(args.batch.bases[args.batch.feature_count]);
  const u32 shift = 64 - __clzll((high - low) | (FINE - 1)) - FINE_BITS;
  return interval * FINE + u32(lesser<u64>((key - low) >> shift, FINE - 1));
}
