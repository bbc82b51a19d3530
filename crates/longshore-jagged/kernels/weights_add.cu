// Adds each id's weight, and one, to the totals of its unique id. The host defines WEIGHT.

#include "tile.cuh"
#include "cache.cuh"
#include "weights.cuh"

LS_DEVICE void record(const WeightArgs& args, u32 rank, float sum, u32 count) {
  Total& total = args.totals[rank];
  if (args.whole_counts) {
    atomicAdd(&total.sum, sum);
    atomicAdd(&total.count.whole, count);
  } else {
    ls::add_pair(&total.sum, sum, float(count));
  }
}

LS_KERNEL(weights_add, WeightArgs, THREADS) {
  __shared__ u32 tags[LINES], counts[LINES];
  __shared__ float sums[LINES];
  const WEIGHT* weights = static_cast<const WEIGHT*>(args.weights);
  for (u32 tile = blockIdx.x; tile < tiles_of(args.id_count); tile += gridDim.x) {
    Index index[EACH];
    WEIGHT weight[EACH];
    bool bad = false;
    FOR_EACH(k) {
      const u32 i = lesser(item(tile, k), args.id_count - 1);
      index[k] = ls::load_once(args.reverse + i);
      weight[k] = weights[i];
      tags[own_line(k)] = VACANT;
      counts[own_line(k)] = 0;
      sums[own_line(k)] = 0;
    }
    FOR_EACH(k) bad |= as_unsigned(index[k]) >= args.unique_count;
    const u64 checked = u64(__syncthreads_or(bad) != 0) << 32 | 1;
    const u64 earlier = threadIdx.x == 0 ? atomicAdd(args.progress, checked) : 0;

    FOR_EACH(k) {
      const bool valid = as_unsigned(index[k]) < args.unique_count;
      const u32 rank = valid && item(tile, k) < args.id_count ? u32(index[k]) : VACANT;
      float sum = float(weight[k]);
      u32 count = rank != VACANT;

      // Floats that meet in shared memory take turns, so a crowd is added up in the wave first.
      const bool with_first_lane = rank == ls::shuffle(rank, 0);
      const u32 crowd = __popcll(ls::ballot(with_first_lane));
      if (crowd >= 4) {
        const float crowd_sum = ls::wave_sum(with_first_lane ? sum : 0.0f);
        if (with_first_lane) sum = crowd_sum, count *= ls::lane() == 0 ? crowd : 0;
      }
      if (count == 0) continue;

      const u32 line = rank % LINES;
      if (claim(tags + line, rank) == rank) {
        atomicAdd(sums + line, sum);
        atomicAdd(counts + line, count);
      } else {
        record(args, rank, sum, count);
      }
    }
    // The host need not wait for the sums, only for the last tile to be checked.
    if (threadIdx.x == 0 && u32(earlier) + 1 == tiles_of(args.id_count)) {
      *args.progress = 0;
      *static_cast<volatile i64*>(args.verdict) = (earlier + checked) >> 32 != 0;
    }
    __syncthreads();

    FOR_EACH(k) {
      const u32 line = own_line(k);
      if (tags[line] != VACANT) record(args, tags[line], sums[line], counts[line]);
    }
  }
}
