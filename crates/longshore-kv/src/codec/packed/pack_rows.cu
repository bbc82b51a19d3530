// Packs rows into a pool, or into staging memory.

#include "packing.cuh"

// The rounds whose loads are in flight together.
constexpr u32 ROUNDS_AT_ONCE = 2;
constexpr u64 NO_ROW = ~u64(0);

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
LS_DEVICE void store_quarter(const Args& args, const Part& part, u64 row, u32 tile, T value) {
  ls::store_once(packed_pointer<T>(args, address_of(part, row, tile, TILE_LANES * sizeof value)) + quarter(), value);
}

// The copy engine cannot skip a row, so it is given the bytes that are there already.
LS_DEVICE void keep_tile(const Args& args, u32 tile, const Row& row) {
  const auto keep = [&](Part Parts::* part, u32 bytes) {
    const u64 staged = address_of(args.packing.staged.*part, row.position, tile, bytes);
    const u64 in_pool = address_of(args.packing.pool.*part, row.dst_slot, tile, bytes);
#pragma unroll 1
    for (u32 n = 0; n < bytes; ++n) reinterpret_cast<u8*>(staged)[n] = *on_device<u8>(args, in_pool + n);
  };
  keep(&Parts::mantissas, MANTISSA_BYTES);
  keep(&Parts::nibbles, NIBBLE_BYTES);
  keep(&Parts::floors, 1);
}

// Packs each lane's tile from `source` into its packed row, and returns the floor of this lane's. A lane with
// no tile gives a source of 0 and NO_ROW.
LS_DEVICE u32 pack_tiles(const Args& args, u32 own_tile, u64 source, u64 own_row) {
  const Parts& parts = packed_parts(args);
  u32 own_floor = 0;
#pragma unroll 1
  for (u32 first = 0; first < ROUNDS; first += ROUNDS_AT_ONCE) {
    u64 from;
    const auto group_at = ls::ahead<2 * ROUNDS_AT_ONCE>([&](u32 k) {
      const u32 half = k % 2;
      if (half == 0) from = ls::shuffle(source, owner(first + k / 2));
      const Bytes16* group = on_device<Bytes16>(args, from + (half * TILE_LANES + quarter()) * sizeof(Bytes16));
      return from ? group : reinterpret_cast<const Bytes16*>(anywhere(args));
    });
    Bytes16 groups[ROUNDS_AT_ONCE][2];
#pragma unroll
    for (u32 n = 0; n < ROUNDS_AT_ONCE; ++n) {
#pragma unroll
      for (u32 half = 0; half < 2; ++half) groups[n][half] = ls::load_once(group_at(2 * n + half));
    }
    ls::await_loads();
#pragma unroll
    for (u32 n = 0; n < ROUNDS_AT_ONCE; ++n) {
      u32 pairs[8];
      memcpy(pairs, groups[n], sizeof pairs);
      const u32 round = first + n, floor = choose_floor(pairs), base = floor == WIDE ? 0 : floor * EACH_BYTE;
      const Bytes a = split(pairs[0], pairs[1]), b = split(pairs[2], pairs[3]);
      const Bytes c = split(pairs[4], pairs[5]), d = split(pairs[6], pairs[7]);

      const u64 row = ls::shuffle(own_row, owner(round));
      const u32 tile = ls::shuffle(own_tile, owner(round));
      if (row != NO_ROW) {
        store_quarter(args, parts.mantissas, row, tile, Bytes16{a.mantissas, b.mantissas, c.mantissas, d.mantissas});
        store_quarter(args, parts.nibbles, row, tile,
                      low_halves(a.exponents - base, b.exponents - base, c.exponents - base, d.exponents - base));
        if (floor == WIDE)
          store_quarter(args, parts.overflow, row, tile,
                        low_halves(a.exponents >> 4, b.exponents >> 4, c.exponents >> 4, d.exponents >> 4));
      }
      const u32 handed_back = ls::shuffle(floor, ls::lane() % TILES_A_ROUND * TILE_LANES);
      if (ls::lane() / TILES_A_ROUND == round) own_floor = handed_back;
    }
  }
  return own_floor;
}

LS_KERNEL(pack_rows, Args, 1024) {
  report_bad_indices(args);
  u32 wide_tiles = 0;

  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    const Job job = job_of(args, item);
    const Place src = job.strand.src;
    const u64 src_tile = column_address(job.strand, src, job.tile - job.strand.first_column);

    for (u32 skipped = 0; skipped < args.count; skipped += args.step) {
      const Row row = row_of(args, job, skipped);
      if (STAGED && row.bad) keep_tile(args, job.tile, row);

      const u64 source = row.valid ? in_slot(src, src_tile, row.src_slot) : 0;
      const u64 packed = row.valid ? packed_row(row.position, row.dst_slot) : NO_ROW;
      const u32 floor = pack_tiles(args, job.tile, source, packed);
      if (row.valid)
        ls::store_once(packed_pointer<u8>(args, address_of(packed_parts(args).floors, packed, job.tile, 1)), u8(floor));
      wide_tiles += row.valid && floor == WIDE;
    }
  }
  if (!STAGED) report_wide_tiles(args, wide_tiles);
}
