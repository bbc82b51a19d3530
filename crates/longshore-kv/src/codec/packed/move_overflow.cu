// Moves the overflow of a chunk's wide tiles between staging memory and the pool.
//
// The copy engine carries only what every tile has, so that the host need not know any size. This
// kernel carries the rare rest. It crosses the link, and so keeps to the quota where packing does not.

#include "packing.cuh"

// The floors that a thread has in flight. Two threads share a tile.
constexpr u32 FLOORS = 8, HALVES = OVERFLOW_BYTES / sizeof(Bytes16);

LS_KERNEL(move_overflow, Args, 1024) {
  const Parts &pool = args.packing.pool, &staged = args.packing.staged;
  const u32 tiles = args.end_column - args.first_column, half = threadIdx.x % HALVES;
  u32 wide_tiles = 0;

  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    const u32 tile = args.first_column + u32(item) / HALVES % tiles, first = u32(item) / HALVES / tiles;
    u32 wide = 0;
#pragma unroll
    for (u32 k = 0; k < FLOORS; ++k) {
      const bool listed = first + k * args.step < args.count;
      const u64 floor = address_of(staged.floors, listed ? first + k * args.step : first, tile, 1);
      wide |= u32(listed & (*reinterpret_cast<const LS_GLOBAL u8*>(floor) > HIGHEST_FLOOR)) << k;
    }
    for (; wide; wide &= wide - 1) {
      const u32 position = first + (__ffs(wide) - 1) * args.step;
      const u64 dst = slot_at(args.dst, position), src = slot_at(args.src, position);
      if (dst >= args.dst.slots || src >= args.src.slots) continue;

      const u64 overflow = address_of(pool.overflow, OUTWARD ? dst : src, tile, OVERFLOW_BYTES);
      Bytes16* const in_pool = on_device<Bytes16>(args, overflow) + half;
      Bytes16* const in_staging =
          reinterpret_cast<Bytes16*>(address_of(staged.overflow, position, tile, OVERFLOW_BYTES)) + half;
      ls::store_once(OUTWARD ? in_pool : in_staging, ls::load_once(OUTWARD ? in_staging : in_pool));
      wide_tiles += half == 0;
    }
  }
  report_wide_tiles(args, wide_tiles);
}
