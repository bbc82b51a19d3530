// Rounds counts that were made in integers to floats.

#include "tile.cuh"
#include "weights.cuh"

LS_KERNEL(weights_round, WeightArgs, THREADS) {
  for (u64 u = ls::grid_thread(); u < args.unique_count; u += ls::grid_threads()) {
    args.totals[u].count.exact = float(args.totals[u].count.whole);
  }
}
