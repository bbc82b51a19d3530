// Clears the rows that got no sum. After a dedup there are none. The host defines BYTES, a column's.

#include "tile.cuh"
#include "rows.cuh"

typedef Access<BYTES>::Word Word;

struct GapArgs {
  const u8* stored;
  Word* sums;
  u32 row_count;
  u32 columns;
};

LS_KERNEL(sum_gaps, GapArgs, THREADS) {
  for (u32 tile = blockIdx.x; tile < tiles_of(args.row_count); tile += gridDim.x) {
    bool missing[EACH];
    FOR_EACH(k) missing[k] = item(tile, k) < args.row_count && !args.stored[item(tile, k)];
    FOR_EACH(k) {
      const u64 gaps = ls::ballot(missing[k]);
      if (!gaps) continue;
      // The wave goes through its lanes' rows as one stretch of memory.
      Word* rows = args.sums + u64(item(tile, k) - ls::lane()) * args.columns;
      for (u64 i = ls::lane(); i < u64(ls::WAVE) * args.columns; i += ls::WAVE) {
        if (gaps >> i / args.columns & 1) rows[i] = zero_word<Word>();
      }
    }
  }
}
