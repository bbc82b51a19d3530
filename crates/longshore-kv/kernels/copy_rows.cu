// Gathers and scatters the rows of many buffers in one launch.
//
// A strand is one pair of buffers. Laid end to end, the strands' rows make one wide row, whose
// columns are UNITs. A thread looks up one column, and then copies it for DEPTH slots with all of
// its loads in flight at once: the link's latency is hidden by depth, since blocks are few.
//
//   UNIT      the widest type that every address and length is a multiple of
//   DEPTH     the loads that a thread has in flight
//   GENERAL   whether there are pages, or host memory that the GPU sees in pieces
//   STAGED    whether rows go to staging memory, laid out as the copy engine will find them

using ls::Bytes16;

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

struct Args {
  const Strand* strands;
  u64 strand_count;
  const Piece* pieces;
  u64 piece_count;
  IndexList dst, src;
  u64 count;                     // of indices
  u64 first_column, end_column;  // the strands' own
  u64 items;
  // Exactly one is not 0. Neighbouring threads should touch neighbouring host bytes, so they go
  u64 sweep_columns;  // across the strands, where a slot's rows lie together,
  u64 sweep_slots;    // or down the slots of one strand.
  u8* staging;
};

constexpr u64 LINE_COLUMNS = LINE_BYTES / sizeof(UNIT);

// The last of `count` entries whose key is at most `value`.
template <class T>
LS_DEVICE const T& last_at_most(const T* entries, u32 count, u64 T::*key, u64 value) {
  while (count > 1) {
    const u32 half = count / 2;
    if (entries[half].*key <= value) entries += half;
    count -= half;
  }
  return *entries;
}

LS_DEVICE u64 slot_at(const IndexList& list, u64 position) {
  const i32* word = reinterpret_cast<const i32*>(list.first + i64(position) * list.stride);
  const i32 low = word[0], high = list.is_64_bit ? word[1] : low >> 31;
  return u64(u32(high)) << 32 | u32(low);  // a negative index becomes a huge one
}

// `column` is the address of the column in slot 0.
LS_DEVICE UNIT* address_of(const Args& args, const Place& place, u64 column, u64 slot) {
  if (GENERAL && place.page_slots) {
    column += slot / place.page_slots * place.page_stride;
    slot %= place.page_slots;
  }
  u64 address = column + slot * place.slot_stride;
  if (GENERAL && args.piece_count) address += last_at_most(args.pieces, args.piece_count, &Piece::address, address).shift;
  return reinterpret_cast<UNIT*>(address);
}

LS_DEVICE UNIT knob_load(const UNIT* p) {
#if LS_NVIDIA && KNOB_LOAD
  uint4 v;
#if KNOB_LOAD == 1
  asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.b32 {%0,%1,%2,%3},[%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
#elif KNOB_LOAD == 2
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0,%1,%2,%3},[%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
#else
  asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0,%1,%2,%3},[%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
#endif
  return v;
#else
  return ls::load_once(p);
#endif
}

LS_KERNEL(copy_rows, Args, 1024) {
  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    // Find the strand, the column within it, and the positions in the index lists.
    const bool across = args.sweep_columns != 0;
    const u64 sweep = item / (args.sweep_columns | args.sweep_slots);
    const u64 wide_column = across ? args.first_column / LINE_COLUMNS * LINE_COLUMNS + item - sweep * args.sweep_columns
                                   : args.first_column + sweep;
    if (wide_column < args.first_column || wide_column >= args.end_column) continue;
    const Strand& strand = last_at_most(args.strands, args.strand_count, &Strand::first_column, wide_column);
    u64 column = wide_column - strand.first_column, first = sweep * DEPTH, step = 1;
    if (!across) {
      const u64 within = item - (strand.first_column - args.first_column) * args.sweep_slots;
      first = within / strand.columns;
      column = within - first * strand.columns;
      step = args.sweep_slots;
    }
    const u64 segment = column < strand.segment_columns ? 0 : column / strand.segment_columns;
    const u64 offset = (column - segment * strand.segment_columns) * sizeof(UNIT);
    const Place src = strand.src;
    const u64 src_column = src.base + segment * src.segment_stride + offset;
    const u64 dst_column = strand.dst.base + segment * strand.dst.segment_stride + offset;

    // Indices first, then rows: no load waits for another of its kind.
    u64 slots[DEPTH];
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) slots[k] = first + k * step < args.count ? slot_at(args.src, first + k * step) : 0;
    UNIT values[DEPTH];
    u32 loaded = 0;
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      if (first + k * step >= args.count) break;
      if (slots[k] < args.src.slots) {
        values[k] = knob_load(address_of(args, src, src_column, slots[k]));
        loaded |= 1u << k;
      } else if (column == 0) {
        *args.src.fault = slots[k];
      }
    }

#if STAGED
    u8* const plane = args.staging + strand.plane_start * args.count + strand.plane_offset + column * sizeof(UNIT);
    const u64 plane_width = strand.plane_width;
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      const u64 position = first + k * step;
      if (position >= args.count) break;
      // The copy engine cannot skip a row, so it is given the bytes that are there already.
      if (!(loaded >> k & 1)) values[k] = *address_of(args, strand.dst, dst_column, slot_at(args.dst, position));
      *reinterpret_cast<UNIT*>(plane + position * plane_width) = values[k];
    }
#else
    const Place dst = strand.dst;
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) slots[k] = loaded >> k & 1 ? slot_at(args.dst, first + k * step) : 0;
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      if (!(loaded >> k & 1)) continue;
      if (slots[k] < args.dst.slots) {
#if KNOB_STORE
        *address_of(args, dst, dst_column, slots[k]) = values[k];
#else
        ls::store_once(address_of(args, dst, dst_column, slots[k]), values[k]);
#endif
      } else if (column == 0) {
        *args.dst.fault = slots[k];
      }
    }
#endif
  }
}
