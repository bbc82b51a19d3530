// Counts each unique id and finds its lowest feature, from the reverse index.
// The counts start as zeros and the features as all ones. Either may be absent.

#include "tile.cuh"
#include "cache.cuh"
#include "unique.cuh"

LS_DEVICE u32* as_counter(i32* entry) { return reinterpret_cast<u32*>(entry); }
LS_DEVICE u64* as_counter(i64* entry) { return reinterpret_cast<u64*>(entry); }

LS_DEVICE void record(const Args& args, u32 rank, u32 count, u32 feature) {
  if (args.out_counts) atomicAdd(as_counter(args.out_counts + rank), count);
  if (args.out_features && feature < *as_counter(args.out_features + rank)) {
    atomicMin(as_counter(args.out_features + rank), feature);
  }
}

LS_KERNEL(tally, Args, THREADS) {
  __shared__ u32 tags[LINES], counts[LINES], features[LINES];
  if (failed(args)) return;
  for (u32 tile = blockIdx.x; tile < tiles_of(args.id_count); tile += gridDim.x) {
    u32 rank[EACH];
    FOR_EACH(k) {
      rank[k] = item(tile, k) < args.id_count ? u32(args.out_reverse[item(tile, k)]) : 0;
      tags[own_line(k)] = features[own_line(k)] = VACANT;
      counts[own_line(k)] = 0;
    }
    __syncthreads();

    u32 feature = 0, feature_end = 0;
    FOR_EACH(k) {
      const u32 i = item(tile, k), line = rank[k] % LINES;
      if (i >= args.id_count) continue;
      if (i >= feature_end) {
        feature = feature_at(args, i);
        feature_end = args.first_ids[feature + 1];
      }
      if (claim(tags + line, rank[k]) == rank[k]) {
        atomicAdd(counts + line, 1u);
        atomicMin(features + line, feature);
      } else {
        record(args, rank[k], 1, feature);
      }
    }
    __syncthreads();

    FOR_EACH(k) {
      const u32 line = own_line(k);
      if (tags[line] != VACANT) record(args, tags[line], counts[line], features[line]);
    }
  }
}
