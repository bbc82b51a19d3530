// Turns the buckets' sizes into their starts.

#include "tile.cuh"
#include "scan.cuh"
#include "unique.cuh"
#include "sort.cuh"

LS_KERNEL(sort_scan, SortArgs, THREADS) {
  const u32 items = items_at(args, args.level);
  const u32 entries = (items / SAMPLED + 1) * FINE + 1, tiles = tiles_of(entries);
  if (items == 0 || blockIdx.x >= tiles) return;
  for (u32 tile; (tile = take_tile(args.scan)) < tiles;) {
    const u32 first = tile * TILE + threadIdx.x * EACH;
    u32 size[EACH], own = 0;
    FOR_EACH(k) own += size[k] = first + k < entries ? args.starts[first + k] : 0;
    const Sums<u32> sums = block_sums(own);
    u32 start = sum_of_earlier_tiles(args.scan, tile, sums.total) + sums.before;
    FOR_EACH(k) {
      if (first + k < entries) args.starts[first + k] = start;
      start += size[k];
    }
    if (tiles <= gridDim.x) return;  // every tile has a block of its own
  }
}
