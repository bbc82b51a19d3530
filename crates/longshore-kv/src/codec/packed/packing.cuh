// The packed form of bf16, which docs/packing.md describes and tile.rs also implements.
//
// A value's sign and mantissa make a byte, and its exponent a nibble that counts up from its tile's
// floor. A tile whose exponents do not fit is wide: its nibbles are the exponents' low halves, and the
// high halves lie in the overflow.
//
// A column is a tile here. Each lane finds the addresses of one, and moves its floor, so that a wave's
// floors are one access. The wave then moves the tiles themselves together, 4 lanes to a tile and so
// in 4 rounds, which makes each access whole lines. A wave therefore never parts.
//
// A lane has two of its tile's groups of 8 values: group q, and group q + 4.

// 64 bf16 values, which are packed together.
struct Tile {
  ls::Bytes16 groups[8];
};

#include "strands.cuh"

// Where one part of tile 0 would lie in the first row, and how much further it lies in each next one.
struct Part {
  u64 base, pitch;
};

struct Parts {
  Part mantissas, nibbles, floors, overflow;
};

struct Packing {
  Parts pool;    // its rows are slots
  Parts staged;  // its rows are positions in the lists
  u64* tallies;  // in host memory; receives the overflow that each block has moved, in bytes
};

struct Args : Task {
  Packing packing;
};

constexpr u32 TILE_LANES = 4, ROUNDS = TILE_LANES, TILES_A_ROUND = ls::WAVE / TILE_LANES;
constexpr u32 HIGHEST_FLOOR = 240;  // any floor above it marks a wide tile
constexpr u32 WIDE = 255;
constexpr u32 MANTISSA_BYTES = 64, NIBBLE_BYTES = 32, OVERFLOW_BYTES = 32;  // of a tile
constexpr u32 EACH_BYTE = 0x01010101, LOW_NIBBLES = 0x0f0f0f0f;

// Four values, in the order 0, 2, 1, 3.
struct Bytes {
  u32 mantissas, exponents;
};

LS_DEVICE u32 blend(u32 mask, u32 where_set, u32 where_clear) { return (where_set & mask) | (where_clear & ~mask); }

LS_DEVICE Bytes split(u32 first_pair, u32 second_pair) {
  const u32 first = blend(0x007f007f, first_pair, first_pair >> 8),
            second = blend(0x7f007f00, second_pair << 8, second_pair);
  return {blend(0x00ff00ff, first, second), blend(0x00ff00ff, first_pair >> 7, second_pair << 1)};
}

LS_DEVICE u32 first_pair(Bytes four) {
  return blend(0x7f807f80, four.exponents << 7, blend(0x00ff00ff, four.mantissas, four.mantissas << 8));
}

LS_DEVICE u32 second_pair(Bytes four) {
  return blend(0x7f807f80, four.exponents >> 1, blend(0x00ff00ff, four.mantissas >> 8, four.mantissas));
}

// The lane whose tile this lane works on in `round`, and which quarter of it.
LS_DEVICE u32 owner(u32 round) { return round * TILES_A_ROUND + ls::lane() / TILE_LANES; }
LS_DEVICE u32 quarter() { return threadIdx.x % TILE_LANES; }

// What a lane with no tile loads from. A load under a condition would be followed by a move, which
// waits for it, and then no two would be in flight together.
LS_DEVICE u64 anywhere(const Args& args) { return u64(args.strands); }

// A lane's tile, for the indices from `first`.
struct Job {
  const Strand& strand;
  u32 tile, first;
  bool exists;
};

LS_DEVICE Job job_of(const Args& args, u64 item) {
  // Each sweep starts at another tile, or the same waves would always get the layers that pack worst.
  const u64 first = item / args.columns_across, rotation = (u32(first) * 0x9e3779b1u >> 24) * ls::WAVE;
  const u64 tile = args.first_across + (item + rotation) % args.columns_across;
  const bool exists = tile >= args.first_column && tile < args.end_column && first < args.step;
  const u32 ours = exists ? tile : args.first_column;
  return {strand_of(args, ours), ours, u32(first), exists};
}

// The row that a job comes to after `skipped` indices. Past the end of the lists it is neither valid nor bad.
struct Row {
  u32 position;
  u64 dst_slot, src_slot;
  bool valid, bad;
};

LS_DEVICE Row row_of(const Args& args, const Job& job, u32 skipped) {
  const bool listed = job.exists && skipped + job.first < args.count;
  const u32 position = listed ? skipped + job.first : 0;
  const u64 dst_slot = slot_at(args.dst, position), src_slot = slot_at(args.src, position);
  const bool valid = listed & (dst_slot < args.dst.slots) & (src_slot < args.src.slots);
  return {position, dst_slot, src_slot, valid, listed && !valid};
}

// Where a tile has its `bytes` of one part. None straddles two pieces.
LS_DEVICE u64 address_of(const Part& part, u64 row, u32 tile, u32 bytes) {
  return part.base + row * part.pitch + u64(tile) * bytes;
}

// The parts that a kernel packs into or unpacks from, and the row there of a position whose slot is `in_pool`.
LS_DEVICE const Parts& packed_parts(const Args& args) { return STAGED ? args.packing.staged : args.packing.pool; }
LS_DEVICE u64 packed_row(u32 position, u64 in_pool) { return STAGED ? position : in_pool; }

template <class T>
LS_DEVICE T* packed_pointer(const Args& args, u64 address) {
  return STAGED ? reinterpret_cast<T*>(address) : on_device<T>(args, address);
}

// Tells the host of the wide tiles that this block met. Every thread of the block must call it.
LS_DEVICE void report_wide_tiles(const Args& args, u32 met) {
  __shared__ u64 total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  if (met) atomicAdd(&total, u64(met));
  __syncthreads();
  if (threadIdx.x == 0) args.packing.tallies[blockIdx.x] = total * OVERFLOW_BYTES;
}
