// Packs rows into a pool's records, or into staging memory. Overflow always goes straight to the
// pool, so the copy engine carries a size that does not depend on the data.

#include "packing.cuh"

// The rounds whose loads are in flight together.
constexpr u32 ROUNDS_AT_ONCE = 2;

// The lowest exponent that the tile's nibbles can mean, or WIDE if some exponent lies below it.
LS_DEVICE u32 choose_floor(const u32 (&pairs)[8]) {
  u32 highest = 0, lowest = ~0u;  // with the exponent in the top byte
#pragma unroll
  for (u32 n = 0; n < 16; ++n) {
    const u32 magnitude = pairs[n / 2] << (n % 2 ? 1 : 17);
    highest = magnitude > highest ? magnitude : highest;
    lowest = magnitude < lowest ? magnitude : lowest;
  }
#pragma unroll
  for (u32 distance = 1; distance < TILE_LANES; distance *= 2) {
    const u32 other = ls::shuffle(highest, ls::lane() ^ distance);
    highest = other > highest ? other : highest;
  }
  const u32 floor = highest >> 24 > 15 ? (highest >> 24) - 15 : 0;
  const u32 lanes_below_floor = ls::ballot(lowest >> 24 < floor) >> (ls::lane() - quarter());
  return lanes_below_floor % (1 << TILE_LANES) ? WIDE : floor;
}

// The low half of each byte, two to a byte.
LS_DEVICE u64 low_halves(u32 a, u32 b, u32 c, u32 d) {
  return u64(blend(LOW_NIBBLES, c, d << 4)) << 32 | blend(LOW_NIBBLES, a, b << 4);
}

template <class T>
LS_DEVICE T* in_record(const Args& args, u64 address) {
  return STAGED ? reinterpret_cast<T*>(address) : on_device<T>(args, address);
}

// The copy engine cannot skip a row, so it is given the bytes that are there already.
LS_DEVICE void keep_tile(const Args& args, u32 tile, u64 staged, u64 record) {
  const auto keep = [&](u64 part, u32 bytes) {
#pragma unroll 1
    for (u64 n = part; n < part + bytes; ++n) *in_record<u8>(args, staged + n) = *on_device<u8>(args, record + n);
  };
  keep(mantissas_of(tile), 64);
  keep(nibbles_of(args, tile), 32);
  keep(floor_of(args, tile), 1);
}

// Packs each lane's tile from `source` into `record`, and returns the floor of this lane's. A lane with
// no tile gives 0 for both.
LS_DEVICE u32 pack_tiles(const Args& args, u32 own_tile, u64 source, u64 record, u64 overflow) {
  u32 own_floor = 0;
#pragma unroll 1
  for (u32 first = 0; first < ROUNDS; first += ROUNDS_AT_ONCE) {
    Bytes16 groups[ROUNDS_AT_ONCE][2];
#pragma unroll
    for (u32 n = 0; n < ROUNDS_AT_ONCE; ++n) {
      const u64 from = ls::shuffle(source, owner(first + n));
#pragma unroll
      for (u32 half = 0; half < 2; ++half) {
        const Bytes16* group = on_device<Bytes16>(args, from + (half * TILE_LANES + quarter()) * sizeof(Bytes16));
        groups[n][half] = ls::load_once(from ? group : reinterpret_cast<const Bytes16*>(anywhere(args)));
      }
    }
#pragma unroll
    for (u32 n = 0; n < ROUNDS_AT_ONCE; ++n) {
      u32 pairs[8];
      memcpy(pairs, groups[n], sizeof pairs);
      const u32 round = first + n, floor = choose_floor(pairs), base = floor == WIDE ? 0 : floor * EACH_BYTE;
      const Bytes a = split(pairs[0], pairs[1]), b = split(pairs[2], pairs[3]);
      const Bytes c = split(pairs[4], pairs[5]), d = split(pairs[6], pairs[7]);

      const u64 to = ls::shuffle(record, owner(round));
      const u32 tile = ls::shuffle(own_tile, owner(round));
      if (to) {
        const Bytes16 mantissas = {a.mantissas, b.mantissas, c.mantissas, d.mantissas};
        const u64 nibbles = low_halves(a.exponents - base, b.exponents - base, c.exponents - base, d.exponents - base);
        ls::store_once(in_record<Bytes16>(args, to + mantissas_of(tile)) + quarter(), mantissas);
        ls::store_once(in_record<u64>(args, to + nibbles_of(args, tile)) + quarter(), nibbles);
      }
      if (ls::ballot(floor == WIDE)) {
        u64* const spill = on_device<u64>(args, ls::shuffle(overflow, owner(round))) + quarter();
        if (to && floor == WIDE)
          ls::store_once(spill, low_halves(a.exponents >> 4, b.exponents >> 4, c.exponents >> 4, d.exponents >> 4));
      }
      const u32 handed_back = ls::shuffle(floor, ls::lane() % TILES_A_ROUND * TILE_LANES);
      if (ls::lane() / TILES_A_ROUND == round) own_floor = handed_back;
    }
  }
  return own_floor;
}

LS_KERNEL(pack_rows, Args, 1024) {
  report_bad_indices(args);
  const Packing& pool = args.packing;
  u32 wide_tiles = 0;

  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    const Job job = job_of(args, item);
    const Place src = job.strand.src;
    const u64 src_tile = column_address(job.strand, src, job.tile - job.strand.first_column);

    for (u32 skipped = 0; skipped < args.count; skipped += args.step) {
      const Row row = row_of(args, job, skipped);
      const u64 in_pool = pool.records + row.dst_slot * pool.record_bytes;
      const u64 record =
          STAGED ? u64(args.staging) + job.strand.plane_start * args.count + row.position * pool.record_bytes : in_pool;
      if (STAGED && row.bad) keep_tile(args, job.tile, record, in_pool);

      const u64 source = row.valid ? in_slot(src, src_tile, row.src_slot) : 0;
      const u32 floor = pack_tiles(args, job.tile, source, row.valid ? record : 0,
                                   pool.records + overflow_of(args, job.tile, row.dst_slot));
      if (row.valid) ls::store_once(in_record<u8>(args, record + floor_of(args, job.tile)), u8(floor));
      wide_tiles += row.valid && floor == WIDE;
    }
  }
  report_wide_tiles(args, wide_tiles);
}
