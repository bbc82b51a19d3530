// Gathers and scatters the rows of many buffers in one launch.
//
// A strand is one pair of buffers. Laid end to end, the strands' rows make one wide row, whose
// columns are UNITs. A thread looks up one column, and then copies it for every `step`th index, DEPTH
// at a time. Blocks are few, so the link's latency must be hidden by those loads being in flight
// together.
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
  const Piece* pieces;
  u8* staging;
  IndexList dst, src;
  u64 first_column, end_column;  // the strands' own
  // Neighbouring threads should touch neighbouring host bytes. Where a slot's rows lie together they
  // go across the strands, over this many columns. If it is 0, they go down the slots of one strand.
  u64 columns_across;
  u64 items;
  u32 strand_count, piece_count;
  u32 count, step;  // in the index lists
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

LS_DEVICE const Strand& strand_of(const Args& args, u64 column) {
  return last_at_most(args.strands, args.strand_count, &Strand::first_column, column);
}

// A negative index becomes a huge one.
LS_DEVICE u64 slot_at(const IndexList& list, u32 position) {
  const i32* words = reinterpret_cast<const i32*>(list.first + position * list.stride);
  const i32 low = words[0], last = words[list.is_64_bit];
  return u64(u32(last >> (list.is_64_bit ? 0 : 31))) << 32 | u32(low);
}

LS_DEVICE void report_bad_indices(const IndexList& list, u32 count) {
  for (u64 position = ls::grid_thread(); position < count; position += ls::grid_threads()) {
    const u64 slot = slot_at(list, position);
    if (slot >= list.slots) *list.fault = slot;
  }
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

// Copies one column of a strand, for the indices from `first`.
LS_DEVICE void copy_column(const Args& args, const Strand& strand, u64 column, u32 first) {
  const u64 segment = column < strand.segment_columns ? 0 : column / strand.segment_columns;
  const u64 offset = (column - segment * strand.segment_columns) * sizeof(UNIT);
  const Place dst = strand.dst, src = strand.src;
  const u64 dst_column = dst.base + segment * dst.segment_stride + offset;
  const u64 src_column = src.base + segment * src.segment_stride + offset;
  const u64 staged_column = strand.plane_start * args.count + strand.plane_offset + column * sizeof(UNIT);
  const u64 plane_width = strand.plane_width;

  for (; first < args.count; first += DEPTH * args.step) {
    const UNIT* from[DEPTH];
    UNIT* to[DEPTH];
    bool wanted[DEPTH], any_wanted = false;
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      wanted[k] = first + k * args.step < args.count;
      const u32 position = wanted[k] ? first + k * args.step : first;
      const u64 dst_slot = slot_at(args.dst, position), src_slot = slot_at(args.src, position);
      from[k] = address_of(args, src, src_column, src_slot);
      to[k] = address_of(args, dst, dst_column, dst_slot);
      const bool valid = (dst_slot < args.dst.slots) & (src_slot < args.src.slots);
      if (STAGED) {
        // The copy engine cannot skip a row, so it is given the bytes that are there already.
        from[k] = valid ? from[k] : to[k];
        to[k] = reinterpret_cast<UNIT*>(args.staging + staged_column + position * plane_width);
      } else {
        wanted[k] &= valid;
      }
      any_wanted |= wanted[k];
    }
    // This keeps the compiler from moving an index's load behind a row's. A wave's loads return in
    // order, so it would wait for the link, and the next row's load with it.
    if (!any_wanted) continue;

    UNIT values[DEPTH];
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      if (wanted[k]) values[k] = knob_load(from[k]);
    }
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      if (wanted[k]) ls::store_once(to[k], values[k]);
    }
  }
}

LS_KERNEL(copy_rows, Args, 1024) {
  report_bad_indices(args.dst, args.count);
  report_bad_indices(args.src, args.count);

  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    if (args.columns_across) {
      // A sweep starts on a line, so that no wave's read straddles two without need.
      const u64 first = item / args.columns_across;
      const u64 column = args.first_column / LINE_COLUMNS * LINE_COLUMNS + item % args.columns_across;
      if (column < args.first_column || column >= args.end_column) continue;
      const Strand& strand = strand_of(args, column);
      copy_column(args, strand, column - strand.first_column, first);
    } else {
      const Strand& strand = strand_of(args, args.first_column + item / args.step);
      const u64 within = item - (strand.first_column - args.first_column) * args.step;
      copy_column(args, strand, within % strand.columns, within / strand.columns);
    }
  }
}
