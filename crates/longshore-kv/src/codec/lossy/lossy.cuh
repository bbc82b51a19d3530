// The lossy codes, which docs/codes.md describes and tile.rs also implements, bit for bit.
//
// A column is a tile here, and 4, 2 or 1 neighbouring lanes share one. A lane has two groups of 8
// values, one from each half of the tile, so that the lanes' accesses are whole sectors. Mixing
// takes shuffles, so a wave never parts: a lane with no row works on slot 0, and stores nothing.
//
//   BITS                              of a code
//   TILE_VALUES                       64, 32 or 16
//   LOW_MAGNITUDES, HIGH_MAGNITUDES   the levels of a code of 4 or 5 bits, a byte each
//   GAUGE_LEVEL                       that of the mixed values' deviation or, with 8 bits, of their largest
//   VALUE_BYTES, MANTISSA_BITS, BIAS, HIGHEST, NOT_A_NUMBER   the values' type, as values.rs describes it

struct Tile {
  u8 bytes[TILE_VALUES * VALUE_BYTES];
};

#include "strands.cuh"

constexpr u32 LANE_VALUES = 16, TILE_LANES = TILE_VALUES / LANE_VALUES;
constexpr u32 SIGN = 1u << (8 * VALUE_BYTES - 1), MAGNITUDES = 1 << (BITS - 1);
constexpr u32 DEPTH = 2;  // the rows that a lane has in flight
constexpr u32 CODE_BYTES = BITS == 8 ? TILE_VALUES : TILE_VALUES / 2;
constexpr u32 FIFTH_BYTES = BITS == 5 ? TILE_VALUES / 8 : 0, EXTRA_BYTES = FIFTH_BYTES + sizeof(u16);
constexpr u32 SCALE_SHIFT = 15;     // a scale is a float without its sign and its lowest bits
constexpr u32 NOT_FINITE = 0xff00;  // any scale from this one on marks a tile with a NaN or an infinity

// 16 bytes, or 8.
template <bool is_long>
struct Word {
  typedef Bytes16 Type;
};
template <>
struct Word<false> {
  typedef u64 Type;
};
typedef Word<VALUE_BYTES == 2>::Type Group;
typedef Word<BITS == 8>::Type Codes;

// A lane's share of a coded tile.
struct Share {
  Codes codes;
  u16 fifths, scale;
};

template <class To, class From>
LS_DEVICE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

LS_DEVICE u32 magnitude_of(u32 number) { return u8((number < 8 ? LOW_MAGNITUDES : HIGH_MAGNITUDES) >> number % 8 * 8); }

LS_DEVICE u32 lane_in_tile() { return threadIdx.x % TILE_LANES; }

// Where a lane's nth value has its code: the two groups' alternate.
LS_DEVICE u32 stored_as(u32 n) { return n % 8 * 2 + n / 8; }

// Flipping these values first spreads a part that all of a tile have in common.
LS_DEVICE bool is_flipped(u32 n) { return 0x96 >> (n % 8 & (n / 8 * TILE_LANES + lane_in_tile())) & 1; }

// Multiplies a tile by the Hadamard matrix of Sylvester.
template <class T>
LS_DEVICE void mix(T (&values)[LANE_VALUES]) {
#pragma unroll
  for (u32 distance = 1; distance < LANE_VALUES; distance *= 2) {
#pragma unroll
    for (u32 n = 0; n < LANE_VALUES; ++n) {
      if (n & distance) continue;
      const T first = values[n], second = values[n + distance];
      values[n] = first + second;
      values[n + distance] = first - second;
    }
  }
#pragma unroll
  for (u32 distance = 1; distance < TILE_LANES; distance *= 2) {
    const T own = ls::lane() & distance ? -1 : 1;
#pragma unroll
    for (u32 n = 0; n < LANE_VALUES; ++n) values[n] = ls::shuffle(values[n], ls::lane() ^ distance) + own * values[n];
  }
}

// ---- Where a lane's work lies -------------------------------------------------------------------

#if STAGED
typedef u32 Count;  // A chunk is some MiB, and 64-bit division is slow.
#else
typedef u64 Count;
#endif

// A tile of a strand, for the indices from `first`.
struct Job {
  const Strand& strand;
  u32 tile, first;
  bool exists;
};

LS_DEVICE Job job_of(const StagedTask& args, u64 item) {
  const Count tiles = args.end_column - args.first_column;
  const bool exists = item / TILE_LANES < tiles * args.step;
  const Count nth = exists ? item / TILE_LANES : 0;
  const Strand& strand = strand_of(args, args.first_column + (args.columns_across ? nth % tiles : nth / args.step));
  const Count before = strand.first_column - args.first_column, own = strand.columns;
  if (args.columns_across) return {strand, u32(nth % tiles - before), u32(nth / tiles), exists};
  const Count within = nth - before * args.step;
  return {strand, u32(within % own), u32(within / own), exists};
}

// A job's kth row. Past the end of the lists it is neither valid nor bad.
struct Row {
  u32 position;
  u64 dst_slot, src_slot;
  bool valid, bad;
};

LS_DEVICE Row row_of(const StagedTask& args, const Job& job, u32 k) {
  const bool listed = job.exists && job.first + k * args.step < args.count;
  const u32 position = listed ? job.first + k * args.step : 0;
  // Staging memory stands in for the host's slots, which are valid and may not have been sent.
  const bool has_dst = !(STAGED && OUTWARD), has_src = !STAGED || OUTWARD;
  const u64 dst_slot = has_dst ? slot_at(args.dst, position) : 0, src_slot = has_src ? slot_at(args.src, position) : 0;
  const bool valid = listed & (!has_dst || dst_slot < args.dst.slots) & (!has_src || src_slot < args.src.slots);
  return {position, dst_slot, src_slot, valid, listed && !valid};
}

// A lane's group in the lower or the upper `half` of a tile.
LS_DEVICE Group* group_at(const StagedTask& args, u64 tile, u32 half) {
  return on_device<Group>(args, tile + (half * TILE_LANES + lane_in_tile()) * sizeof(Group));
}

struct SharePointers {
  Codes* codes;
  u16 *fifths, *scale;
};

// The pool's second segment is the extras. Within a page, both parts have their tiles in order.
LS_DEVICE SharePointers share_in_pool(const StagedTask& args, const Job& job, const Place& pool, u64 slot) {
  const bool has_pages = GENERAL && pool.page_slots;
  const u64 page = pool.base + (has_pages ? slot / pool.page_slots * pool.page_stride : slot * pool.slot_stride);
  const u64 tile = (has_pages ? slot % pool.page_slots * job.strand.columns : 0) + job.tile;
  const u64 extras = page + pool.segment_stride + tile * EXTRA_BYTES;
  return {on_device<Codes>(args, page + tile * CODE_BYTES + lane_in_tile() * sizeof(Codes)),
          on_device<u16>(args, extras + lane_in_tile() * sizeof(u16)), on_device<u16>(args, extras + FIFTH_BYTES)};
}

// Its codes are one strip, and its extras the next.
LS_DEVICE SharePointers share_in_staging(const StagedTask& args, const Job& job, u32 position) {
  const Staging& staging = args.staging;
  const StagedPlace* places = staging.places + (job.strand.strip - staging.first_strip);
  const u32 unit = position / staging.unit_slots;
  const u32 tile = position % staging.unit_slots * u32(job.strand.columns) + job.tile;
  u8* const codes = staging.memory + (places[0].offset + unit * places[0].pitch + tile * CODE_BYTES);
  u8* const extras = staging.memory + (places[1].offset + unit * places[1].pitch + tile * EXTRA_BYTES);
  return {reinterpret_cast<Codes*>(codes) + lane_in_tile(), reinterpret_cast<u16*>(extras) + lane_in_tile(),
          reinterpret_cast<u16*>(extras + FIFTH_BYTES)};
}

LS_DEVICE Share load_share(SharePointers at) {
  return {ls::load_once(at.codes), BITS == 5 ? ls::load_once(at.fifths) : u16(0), ls::load_once(at.scale)};
}
