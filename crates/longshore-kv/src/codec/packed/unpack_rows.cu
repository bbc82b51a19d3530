// Unpacks rows from a pool, or from staging memory. No address depends on the pool's bytes.

#include "packing.cuh"

enum : u32 { FLOOR, MANTISSAS, NIBBLES, OVERFLOW, PARTS };

LS_DEVICE Bytes16 unpack(u32 low_mantissas, u32 high_mantissas, u32 nibbles, u32 floor, u32 overflow) {
  const bool is_wide = floor > HIGHEST_FLOOR;
  const u32 low_base = is_wide ? overflow << 4 & ~LOW_NIBBLES : floor * EACH_BYTE;
  const u32 high_base = is_wide ? overflow & ~LOW_NIBBLES : low_base;
  const Bytes low = {low_mantissas, (nibbles & LOW_NIBBLES) + low_base};
  const Bytes high = {high_mantissas, (nibbles >> 4 & LOW_NIBBLES) + high_base};
  return Bytes16{first_pair(low), second_pair(low), first_pair(high), second_pair(high)};
}

// This lane's quarter of one part of each round's tile, given where its own tile has that part.
template <class T>
LS_DEVICE void fetch(T (&quarters)[ROUNDS], u64 own_part) {
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    quarters[round] = ls::load_once(reinterpret_cast<const T*>(ls::shuffle(own_part, owner(round))) + quarter());
  }
}

LS_KERNEL(unpack_rows, Args, 1024) {
  report_bad_indices(args);
  const Parts& parts = packed_parts(args);
  u32 wide_tiles = 0;
  // Fetching the overflow only once the floor is known costs a second trip over the link. That is
  // rare in real data; where it is the rule, the overflow comes along on the first.
  bool expects_wide = false;

  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    const Job job = job_of(args, item);
    const Place dst = job.strand.dst;
    const u64 dst_tile = column_address(job.strand, dst, job.tile - job.strand.first_column);

    for (u32 skipped = 0; skipped < args.count; skipped += args.step) {
      const Row row = row_of(args, job, skipped);
      const u64 target = row.valid ? in_slot(dst, dst_tile, row.dst_slot) : 0;
      const auto part = [&](bool wanted, const Part& which, u32 bytes) {
        const u64 address = address_of(which, packed_row(row.position, row.src_slot), job.tile, bytes);
        return wanted ? u64(packed_pointer<u8>(args, address)) : anywhere(args);
      };
      const auto own = ls::ahead<PARTS>([&](u32 which) {
        if (which == FLOOR) return part(row.valid, parts.floors, 1);
        if (which == MANTISSAS) return part(row.valid, parts.mantissas, MANTISSA_BYTES);
        if (which == NIBBLES) return part(row.valid, parts.nibbles, NIBBLE_BYTES);
        return part(row.valid, parts.overflow, OVERFLOW_BYTES);
      });

      Bytes16 mantissas[ROUNDS];
      u64 nibbles[ROUNDS], overflows[ROUNDS] = {};
      const u32 floor = ls::load_once(reinterpret_cast<const u8*>(own(FLOOR)));
      fetch(mantissas, own(MANTISSAS));
      fetch(nibbles, own(NIBBLES));
      if (expects_wide) fetch(overflows, own(OVERFLOW));

      const bool is_wide = row.valid && floor > HIGHEST_FLOOR;
      const u64 wide_lanes = ls::ballot(is_wide);
      if (wide_lanes && !expects_wide) fetch(overflows, part(is_wide, parts.overflow, OVERFLOW_BYTES));
      expects_wide = wide_lanes && wide_lanes == ls::ballot(row.valid);
      wide_tiles += is_wide;
      ls::await_loads();

#pragma unroll
      for (u32 round = 0; round < ROUNDS; ++round) {
        const u64 tile = ls::shuffle(target, owner(round));
        const u32 its_floor = ls::shuffle(floor, owner(round));
        if (!tile) continue;
        u32 words[4];
        memcpy(words, &mantissas[round], sizeof words);
#pragma unroll
        for (u32 half = 0; half < 2; ++half) {
          const u32 shift = half * 32;
          const Bytes16 group = unpack(words[2 * half], words[2 * half + 1], nibbles[round] >> shift, its_floor,
                                       overflows[round] >> shift);
          ls::store_once(on_device<Bytes16>(args, tile + (half * TILE_LANES + quarter()) * sizeof group), group);
        }
      }
    }
  }
  if (!STAGED) report_wide_tiles(args, wide_tiles);
}
