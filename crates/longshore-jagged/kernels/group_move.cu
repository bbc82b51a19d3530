// Moves each entry to its place by one digit. Entries of the same digit stay in their order.

#include "tile.cuh"
#include "group.cuh"

static_assert(THREADS == DIGITS, "a thread for each digit");
constexpr u32 WAVES = THREADS / ls::WAVE;

// How many earlier items of the wave's span have this digit. `met` counts them, by digit.
LS_DEVICE u32 rank_in_span(u32* met, u32 digit, bool real) {
  u64 unlike = 0;
  UNROLLED for (u32 bit = 0; bit < DIGIT_BITS; ++bit) {
    const i32 as_sign = i32(digit << (31 - bit));
    unlike |= ls::ballot(as_sign < 0) ^ u64(i64(as_sign >> 31));
  }
  const u64 alike = ls::ballot(real) & ~unlike;
  const u32 earlier = met[digit], below = __popcll(alike & ls::lanes_below());
  ls::sync_wave();
  if (real && below == 0) met[digit] = earlier + __popcll(alike);
  ls::sync_wave();
  return earlier + below;
}

LS_KERNEL(group_move, GroupArgs, THREADS) {
  __shared__ u32 of_wave[WAVES][DIGITS];  // a span's count of a digit, and then where in the tile those go
  __shared__ u32 moves[DIGITS];           // from a place in the sorted tile to the place among all
  __shared__ Entry sorted[TILE];
  const u32 digit = threadIdx.x;
  const bool in_use = digit < args.digits;
  for (u32 tile = blockIdx.x; tile < args.tiles; tile += gridDim.x) {
    Entry entry[EACH];
    load_entries(args, tile, entry);
    const u32 total = in_use ? args.totals[digit] : 0;
    const u32 in_earlier_tiles = in_use ? args.counts[digit * args.tiles + tile] : 0;
    UNROLLED for (u32 w = 0; w < WAVES; ++w) of_wave[w][digit] = 0;
    __syncthreads();

    // Each wave ranks its span.
    u32 rank[EACH];
    FOR_EACH(k) rank[k] = rank_in_span(of_wave[ls::wave()], digit_of(args, entry[k]), item(tile, k) < args.id_count);
    __syncthreads();

    // Each thread finds where its digit starts, in the tile and among all. One scan does for both.
    u32 in_tile = 0;
    UNROLLED for (u32 w = 0; w < WAVES; ++w) in_tile += of_wave[w][digit];
    const u64 starts = block_sums(u64(total) << 32 | in_tile).before;
    u32 place = u32(starts);
    moves[digit] = u32(starts >> 32) + in_earlier_tiles - place;
    UNROLLED for (u32 w = 0; w < WAVES; ++w) {
      const u32 count = of_wave[w][digit];
      of_wave[w][digit] = place;
      place += count;
    }
    __syncthreads();

    // The tile is sorted in shared memory first, so that neighbouring lanes write neighbouring entries.
    FOR_EACH(k) {
      if (item(tile, k) < args.id_count) sorted[of_wave[ls::wave()][digit_of(args, entry[k])] + rank[k]] = entry[k];
    }
    __syncthreads();
    FOR_EACH(k) {
      const u32 i = k * THREADS + threadIdx.x;
      if (tile * TILE + i < args.id_count) args.to[moves[digit_of(args, sorted[i])] + i] = sorted[i];
    }
  }
}
