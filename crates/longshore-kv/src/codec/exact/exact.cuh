// The exact code, which docs/codes.md describes and cell.rs also implements, bit for bit.
//
// A column is a tile here, and two lanes share one. A lane has every other group of 8 values, so that
// their accesses are whole sectors. It works on its 32 exponents all at once, as planes: a word for
// each of their bits. The lanes of a cell build or read its stream together, in shared memory, so a
// wave never parts: a lane with no row works on slot 0, and stores nothing.
//
//   CELL_TILES   1 to 16

struct Tile {
  ls::Bytes16 groups[8];
};

#include "strands.cuh"

// The reserve, where a stream goes on when it outgrows its extras. An extent is some blocks, and then for
// each the place in the pool of the word that names it.
struct Reach {
  const u64* extents;  // their addresses
  const u32* free;     // in host memory: the blocks that saves may take
  u32* taken;          // how many they have; and then how many this one has asked for, if it has a ration
  u64 pool;
  u64 ration;  // the most that it may take; all ones if its worst case fits
  u32 extent_blocks, blocks, free_count;
  u32 only_counts;  // whether to find how many blocks a save would take, and write nothing
};

struct Args : StagedTask {
  Reach reserve;
  u64* tallies;  // in host memory, and zeroed; receives the reserve's bytes that each block of threads has moved
};

constexpr u32 CELL_LANES = 2 * CELL_TILES, WAVE_CELLS = ls::WAVE / CELL_LANES;
constexpr u32 CODE_BYTES = 80 * CELL_TILES, EXTRA_WORDS = (10 * CELL_TILES + 3) / 4;
constexpr u32 LEVELS = 4, WIDE_BITS = 64 * 2 * (LEVELS - 1);  // what a wide tile has in the stream
constexpr u32 LONGEST_STREAM = (CELL_TILES * (8 + WIDE_BITS) + 31) / 32, BLOCK_WORDS = 16;
constexpr u32 MOST_BLOCKS = (LONGEST_STREAM - EXTRA_WORDS + BLOCK_WORDS - 2) / (BLOCK_WORDS - 1);

// A tile's header.
constexpr u32 FLOORS = 64, WIDE = FLOORS - 1, LOWEST_FLOOR = 90, NO_ZEROS = 64, HAS_BLOCK = 128;

// A digit of each of a lane's values. 3 says that there is another, on the next level.
struct Digits {
  u32 low, high;
};

// A lane's share of a cell's codes.
struct Share {
  Bytes16 mantissas[2];
  u64 digits;
};

LS_DEVICE u32 blend(u32 mask, u32 where_set, u32 where_clear) { return (where_set & mask) | (where_clear & ~mask); }
LS_DEVICE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
LS_DEVICE u32 everywhere(u32 bits, u32 bit) { return -(bits >> bit & 1); }

// Turns exponents into planes, and back. Byte g of word n is the nth exponent of group g.
LS_DEVICE void transpose(u32 (&words)[8]) {
#pragma unroll
  for (u32 distance = 1; distance < 8; distance *= 2) {
    const u32 lower = ~0u / ((1 << distance) + 1);
#pragma unroll
    for (u32 n = 0; n < 8; ++n) {
      if (n & distance) continue;
      const u32 first = words[n], second = words[n + distance];
      words[n] = blend(lower, first, second << distance);
      words[n + distance] = blend(lower, first >> distance, second);
    }
  }
}

// Adds the low 8 bits of `number` to each value, and 1 more to those in `carry`.
LS_DEVICE void add(u32 (&planes)[8], u32 number, u32 carry) {
#pragma unroll
  for (u32 bit = 0; bit < 8; ++bit) {
    const u32 other = everywhere(number, bit), differ = planes[bit] ^ other;
    planes[bit] = differ ^ carry;
    carry = blend(differ, carry, other);
  }
}

// ---- The lanes of a cell ------------------------------------------------------------------------

LS_DEVICE u32 lane_in_cell() { return ls::lane() % CELL_LANES; }
LS_DEVICE u32 cell_in_wave() { return ls::lane() / CELL_LANES; }  // a wave's spare lanes have WAVE_CELLS

template <class T>
LS_DEVICE T from_cell(T own, u32 lane) {
  return ls::shuffle(own, (ls::lane() - lane_in_cell() + lane) % ls::WAVE);
}

struct Sums {
  u32 before, all;
};

LS_DEVICE Sums sum_in_cell(u32 own) {
  u32 sum = own;
#pragma unroll
  for (u32 distance = 1; distance < CELL_LANES; distance *= 2) {
    const u32 other = ls::shuffle(sum, (ls::lane() - distance) % ls::WAVE);
    if (lane_in_cell() >= distance) sum += other;
  }
  return {sum - own, from_cell(sum, CELL_LANES - 1)};
}

// A word longer than any stream, since bits are reached by two words.
LS_DEVICE u32* stream_of_cell() {
  __shared__ u32 streams[1024 / ls::WAVE][WAVE_CELLS][LONGEST_STREAM + 1];
  return streams[ls::wave()][cell_in_wave() % WAVE_CELLS];
}

// ---- Where a lane's work lies -------------------------------------------------------------------

#if STAGED
typedef u32 Count;  // A chunk is some MiB, and 64-bit division is slow.
#else
typedef u64 Count;
#endif

// A cell of a strand, for one position in the lists. With none, it is neither valid nor bad.
struct Job {
  const Strand& strand;
  u32 cell, position;
  u64 dst_slot, src_slot;
  bool valid, bad;
};

LS_DEVICE Job job_of(const Args& args, u64 item) {
  const Count cells = Count(args.end_column - args.first_column) / CELL_TILES;
  const Count wanted = item / ls::WAVE * WAVE_CELLS + cell_in_wave();
  const bool exists = cell_in_wave() < WAVE_CELLS && wanted < cells * args.count;
  const Count nth = exists ? wanted : 0;
  const Count column = (args.columns_across ? nth % cells : nth / args.count) * CELL_TILES;
  const Strand& strand = strand_of(args, args.first_column + column);
  const Count before = Count(strand.first_column - args.first_column) / CELL_TILES;
  const Count own = Count(strand.columns) / CELL_TILES, within = nth - before * args.count;
  const u32 cell = args.columns_across ? nth % cells - before : within % own;
  const u32 position = args.columns_across ? nth / cells : within / own;

  // Staging memory stands in for the slots that a load reads, which are valid and may not have been sent.
  const bool has_src = !STAGED || OUTWARD;
  const u64 dst_slot = slot_at(args.dst, position), src_slot = has_src ? slot_at(args.src, position) : 0;
  const bool valid = exists & (dst_slot < args.dst.slots) & (!has_src || src_slot < args.src.slots);
  return {strand, cell, position, dst_slot, src_slot, valid, exists && !valid};
}

// The address of the first of a lane's four groups.
LS_DEVICE u64 values_in_cache(const Job& job, const Place& cache, u64 slot) {
  const u64 tile = column_address(job.strand, cache, job.cell * CELL_TILES + lane_in_cell() / 2);
  return in_slot(cache, tile, slot) + lane_in_cell() % 2 * sizeof(Bytes16);
}

LS_DEVICE Bytes16* group_at(const Args& args, u64 values, u32 group) {
  return on_device<Bytes16>(args, values + 2 * group * sizeof(Bytes16));
}

// The addresses of a cell's two parts.
struct Record {
  u64 codes, extras;
  bool is_staged;
};

// The pool's second segment is the extras. Within a page, both parts have their cells in order.
LS_DEVICE Record record_in_pool(const Job& job, const Place& pool, u64 slot) {
  const bool has_pages = GENERAL && pool.page_slots;
  const u64 page = pool.base + (has_pages ? slot / pool.page_slots * pool.page_stride : slot * pool.slot_stride);
  const u64 cell = (has_pages ? slot % pool.page_slots * (job.strand.columns / CELL_TILES) : 0) + job.cell;
  return {page + cell * CODE_BYTES, page + pool.segment_stride + cell * EXTRA_WORDS * sizeof(u32), false};
}

// Its codes are one strip, and its extras the next.
LS_DEVICE Record record_in_staging(const Args& args, const Job& job) {
  const Staging& staging = args.staging;
  const StagedPlace* places = staging.places + (job.strand.strip - staging.first_strip);
  const u32 unit = job.position / staging.unit_slots;
  const u32 cell = job.position % staging.unit_slots * (u32(job.strand.columns) / CELL_TILES) + job.cell;
  return {u64(staging.memory) + (places[0].offset + unit * places[0].pitch + cell * CODE_BYTES),
          u64(staging.memory) + (places[1].offset + unit * places[1].pitch + cell * EXTRA_WORDS * 4), true};
}

template <class T>
LS_DEVICE T* part_at(const Args& args, const Record& record, u64 address) {
  return record.is_staged ? reinterpret_cast<T*>(address) : on_device<T>(args, address);
}

// The codes are each lane's first mantissas, then each one's second, and then each one's digits.
template <class T>
LS_DEVICE T* codes_at(const Args& args, const Record& record, u32 nth) {
  return part_at<T>(args, record, record.codes + nth * CELL_LANES * sizeof(Bytes16) + lane_in_cell() * sizeof(T));
}

LS_DEVICE u32* extra_at(const Args& args, const Record& record, u32 word) {
  return part_at<u32>(args, record, record.extras + word * sizeof(u32));
}

// A lane has two words of the extras. One past their end counts as the last.
LS_DEVICE u32 extra_word(u32 nth) { return smaller(nth * CELL_LANES + lane_in_cell(), EXTRA_WORDS - 1); }

LS_DEVICE Share load_record(const Args& args, const Record& record, u32 (&extras)[2]) {
  const auto extra = ls::ahead<2>([&](u32 nth) { return extra_at(args, record, extra_word(nth)); });
  const auto mantissas = ls::ahead<2>([&](u32 nth) { return codes_at<Bytes16>(args, record, nth); });
  const u64* const digits = codes_at<u64>(args, record, 2);
  ls::await_loads();
  extras[0] = ls::load_once(extra(0)), extras[1] = ls::load_once(extra(1));
  const Share share = {{ls::load_once(mantissas(0)), ls::load_once(mantissas(1))}, ls::load_once(digits)};
  ls::await_loads();
  return share;
}

// ---- The reserve --------------------------------------------------------------------------------
// The last words of a cell's extras name its blocks, from the end backwards, by their numbers plus 1.

LS_DEVICE u32 naming_word(u32 nth_block) { return EXTRA_WORDS - 1 - nth_block; }

struct Block {
  Bytes16* bytes;
  u64* owner;
};

LS_DEVICE Block block_at(const Reach& reserve, u32 number) {
  Bytes16* const extent = reinterpret_cast<Bytes16*>(reserve.extents[number / reserve.extent_blocks]);
  const u64 within = number % reserve.extent_blocks;
  return {extent + within * (BLOCK_WORDS / 4),
          reinterpret_cast<u64*>(extent + u64(reserve.extent_blocks) * (BLOCK_WORDS / 4)) + within};
}

// Each access to a block crosses the link, whose cost is by the request. So neighbouring lanes take its
// quarters, which makes them one request, and two turns cover all of a cell's blocks.
static_assert(4 * MOST_BLOCKS <= 2 * CELL_LANES, "a lane has more than two quarters");

struct Quarter {
  Bytes16* bytes;  // null if there is none
  u32 first_word;  // in the stream
};

// A lane's quarter in one `turn`. The cell's nth lane gives the `number` of its nth block.
LS_DEVICE Quarter quarter_of(const Reach& reserve, u32 blocks, u32 number, u32 turn) {
  const u32 nth = turn * CELL_LANES + lane_in_cell();
  number = from_cell(number, nth / 4);
  const bool exists = nth < 4 * blocks && number < reserve.blocks;
  return {exists ? block_at(reserve, number).bytes + nth % 4 : nullptr, EXTRA_WORDS - blocks + 4 * nth};
}

// Tells the host of the reserve's blocks that these threads have moved. All of them must call it.
LS_DEVICE void report_blocks(const Args& args, u32 moved) {
  __shared__ u32 total;
  if (threadIdx.x == 0) total = 0;
  if (!__syncthreads_or(moved)) return;
  if (moved) atomicAdd(&total, moved);
  __syncthreads();
  if (threadIdx.x == 0) args.tallies[blockIdx.x] = u64(total) * BLOCK_WORDS * sizeof(u32);
}
