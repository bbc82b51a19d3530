// Counts each tile's entries by digit. In the first pass it also reports ids outside the rows.

#include "tile.cuh"
#include "group.cuh"
#include "rows.cuh"

static_assert(THREADS == DIGITS, "a thread for each digit");

LS_KERNEL(group_count, GroupArgs, THREADS) {
  __shared__ u32 counts[DIGITS];
  for (u32 tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    Entry entry[EACH];
    load_entries(args, tile, entry);
    counts[threadIdx.x] = 0;
    __syncthreads();

    u32 stray = args.id_count;
    FOR_EACH(k) {
      if (item(tile, k) < args.id_count) atomicAdd(counts + digit_of(args, entry[k]), 1u);
      if (entry[k].row == args.row_count) stray = lesser(stray, item(tile, k));
    }
    if (!args.from && stray < args.id_count) report_stray(args.strays, stray, args.row_count);
    __syncthreads();
    if (threadIdx.x < args.digits) args.counts[threadIdx.x * args.tiles + tile] = counts[threadIdx.x];
  }
}
