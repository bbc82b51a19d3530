// Turns each tile's count of a digit into that of the tiles before it. A block takes a digit.

#include "tile.cuh"
#include "group.cuh"

LS_KERNEL(group_scan, GroupArgs, THREADS) {
  for (u32 digit = blockIdx.x; digit < args.digits; digit += gridDim.x) {
    u32* counts = args.counts + digit * args.tiles;
    u32 so_far = 0;
    for (u32 round = 0; round < args.tiles; round += TILE) {
      const u32 first = round + threadIdx.x * EACH;
      u32 count[EACH], own = 0;
      FOR_EACH(k) count[k] = first + k < args.tiles ? counts[first + k] : 0;
      FOR_EACH(k) own += count[k];
      const Sums<u32> sums = block_sums(own);
      u32 before = so_far + sums.before;
      FOR_EACH(k) {
        if (first + k < args.tiles) counts[first + k] = before;
        before += count[k];
      }
      so_far += sums.total;
    }
    if (threadIdx.x == 0) args.totals[digit] = so_far;
  }
}
