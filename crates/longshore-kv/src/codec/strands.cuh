// Where rows lie, for the kernels that move them.
//
// A strand is one pair of buffers. Laid end to end, the strands' rows make one wide row, whose
// columns are UNITs. A thread looks up one column, and then moves it for every `step`th index.
//
//   UNIT      a column's type
//   GENERAL   whether there are pages, or host memory that the GPU sees in pieces
//   STAGED    whether staging memory stands in for the host, laid out as the copy engine carries it
//   OUTWARD   whether staged rows are on their way to the host

#if !LS_NVIDIA && defined(__clang__)
#define memcpy __builtin_memcpy  // With HIP's own, parts of a vector are loaded twice.
#endif

using ls::Bytes16;

// Where a strand's rows lie on one side. Strides wrap, so they may be negative.
struct Place {
  u64 base, slot_stride, segment_stride;
  u64 page_slots, page_stride;  // page_slots is 0 where there are no pages
};

struct Strand {
  u64 first_column, columns, segment_columns;
  Place dst, src;
  u32 strip, strip_offset;  // which run of host bytes it lies in, and how far into it
};

// From this host address on, the GPU's address is so much further.
struct Shift {
  u64 from, by;
};

struct IndexList {
  const u8* first;
  i64 stride;
  u64 is_64_bit;
  u64 slots;
  volatile i64* fault;  // in host memory; receives an index that is out of range. Null if the host has checked
};

// Some strands, for some positions in two lists of slots. Each kernel's arguments start with one.
struct Task {
  const Strand* strands;
  const Shift* shifts;
  IndexList dst, src;
  u64 first_column, end_column;  // the strands' own
  // Neighbouring threads should touch neighbouring host bytes. Where a slot's rows lie together they
  // go across the strands, over these columns: the strands' own, padded to whole lines of the link.
  // If there are none, they go down the slots of one strand.
  u64 first_across, columns_across;
  u64 items;
  u32 strand_count, shift_count;
  u32 count, step;  // in the index lists
  u64 unreported;   // the indices that no earlier launch has looked at: all, or none
};

// Where a strip lies in staging memory: in the chunk's first unit, and from each unit to the next.
struct StagedPlace {
  u32 offset, pitch;
};

struct Staging {
  u8* memory;
  const StagedPlace* places;  // from the strip numbered `first_strip`
  u32 first_strip;
  u32 unit_slots;  // 1, or the slots of a page that travels whole
};

struct StagedTask : Task {
  Staging staging;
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

LS_DEVICE const Strand& strand_of(const Task& task, u64 wide_column) {
  return last_at_most(task.strands, task.strand_count, &Strand::first_column, wide_column);
}

// Where a column of `strand` lies in slot 0 of one of its places.
LS_DEVICE u64 column_address(const Strand& strand, const Place& place, u64 column) {
  const u64 segment = column < strand.segment_columns ? 0 : column / strand.segment_columns;
  return place.base + segment * place.segment_stride + (column - segment * strand.segment_columns) * sizeof(UNIT);
}

template <class T>
LS_DEVICE T* on_device(const Task& task, u64 address) {
  if (GENERAL && task.shift_count) address += last_at_most(task.shifts, task.shift_count, &Shift::from, address).by;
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

LS_DEVICE void report_bad_index(const IndexList& list, u32 position) {
  if (!list.fault) return;
  const u64 slot = slot_at(list, position);
  if (slot >= list.slots) *list.fault = slot;
}

LS_DEVICE void report_bad_indices(const Task& task) {
  for (u64 position = ls::grid_thread(); position < task.unreported; position += ls::grid_threads()) {
    report_bad_index(task.dst, position);
    report_bad_index(task.src, position);
  }
}
