// Where rows lie, for the kernels that move them.
//
// A strand is one pair of buffers. Laid end to end, the strands' rows make one wide row, whose
// columns are UNITs. A thread looks up one column, and then moves it for every `step`th index.
// Blocks are few, so the link's latency must be hidden by many loads being in flight together.
//
//   UNIT      a column's type
//   GENERAL   whether there are pages, or host memory that the GPU sees in pieces
//   STAGED    whether rows go to staging memory, laid out as the copy engine will find them

using ls::Bytes16;

// 64 bf16 values, which are packed together.
struct Tile {
  Bytes16 parts[8];
};

// Where a strand's rows lie on one side. Strides wrap, so they may be negative.
struct Place {
  u64 base, slot_stride, segment_stride;
  u64 page_slots, page_stride;  // page_slots is 0 where there are no pages
};

struct Strand {
  u64 first_column, columns, segment_columns;
  Place dst, src;
  u64 plane_start, plane_width, plane_offset;  // its place in staging memory
};

struct Piece {
  u64 address, shift;  // from this host address on, the GPU's is `shift` further
};

struct IndexList {
  const u8* first;
  i64 stride;
  u64 is_64_bit;
  u64 slots;
  volatile i64* fault;  // in host memory; receives an index that is out of range
};

// The parts of a packed pool: see packing.cuh.
struct Packing {
  u64 records, record_bytes;
  u64 nibbles, floors;            // from the start of a slot's record
  u64 overflow, overflow_stride;  // from the start of the first record
  u64* tallies;                   // in host memory; receives each block's count of wide tiles
};

struct Args {
  const Strand* strands;
  const Piece* pieces;
  u8* staging;
  IndexList dst, src;
  Packing packing;
  u64 first_column, end_column;  // the strands' own
  // Neighbouring threads should touch neighbouring host bytes. Where a slot's rows lie together they
  // go across the strands, over these columns: the strands' own, padded to whole lines of the link.
  // If there are none, they go down the slots of one strand.
  u64 first_across, columns_across;
  u64 items;
  u32 strand_count, piece_count;
  u32 count, step;  // in the index lists
  u32 unreported;   // the indices that no earlier launch has looked at: all, or none
  u32 padding;
};

// The last of `count` entries whose key is at most `value`, or else the first.
template <class T>
LS_DEVICE const T& last_at_most(const T* entries, u32 count, u64 T::* key, u64 value) {
  while (count > 1) {
    const u32 half = count / 2;
    if (entries[half].*key <= value) entries += half;
    count -= half;
  }
  return *entries;
}

LS_DEVICE const Strand& strand_of(const Args& args, u64 wide_column) {
  return last_at_most(args.strands, args.strand_count, &Strand::first_column, wide_column);
}

// Where a column of `strand` lies in slot 0 of one of its places.
LS_DEVICE u64 column_address(const Strand& strand, const Place& place, u64 column) {
  const u64 segment = column < strand.segment_columns ? 0 : column / strand.segment_columns;
  return place.base + segment * place.segment_stride + (column - segment * strand.segment_columns) * sizeof(UNIT);
}

template <class T>
LS_DEVICE T* on_device(const Args& args, u64 address) {
  if (GENERAL && args.piece_count)
    address += last_at_most(args.pieces, args.piece_count, &Piece::address, address).shift;
  return reinterpret_cast<T*>(address);
}

// Where `slot` has what the first has at `in_slot_0`.
LS_DEVICE u64 in_slot(const Place& place, u64 in_slot_0, u64 slot) {
  if (GENERAL && place.page_slots) {
    in_slot_0 += slot / place.page_slots * place.page_stride;
    slot %= place.page_slots;
  }
  return in_slot_0 + slot * place.slot_stride;
}

// A negative index becomes a huge one.
LS_DEVICE u64 slot_at(const IndexList& list, u32 position) {
  const i32* words = reinterpret_cast<const i32*>(list.first + position * list.stride);
  const i32 low = words[0], last = words[list.is_64_bit];
  return u64(u32(last >> (list.is_64_bit ? 0 : 31))) << 32 | u32(low);
}

LS_DEVICE void report_bad_indices(const Args& args) {
  for (u64 position = ls::grid_thread(); position < args.unreported; position += ls::grid_threads()) {
    const u64 dst = slot_at(args.dst, position), src = slot_at(args.src, position);
    if (dst >= args.dst.slots) *args.dst.fault = dst;
    if (src >= args.src.slots) *args.src.fault = src;
  }
}
