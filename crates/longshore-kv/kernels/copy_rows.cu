// Gathers and scatters the rows of many buffers in one launch.
//
//   UNIT    is the widest type that every address and length is a multiple of
//   DEPTH   the rows that a thread has in flight

#include "strands.cuh"

// The slots that a thread moves next.
struct Batch {
  u64 dst[DEPTH], src[DEPTH];
  bool listed[DEPTH];  // the position is not past the end
  bool valid[DEPTH];   // and both of its indices are in range
  // Test this before the rows are loaded. That keeps the compiler from moving an index's load behind
  // a row's: a wave's loads return in order, so it would wait for the link, and the next row with it.
  bool any_valid;
};

LS_DEVICE Batch batch_at(const Args& args, u32 first) {
  Batch batch;
  batch.any_valid = false;
#pragma unroll
  for (u32 k = 0; k < DEPTH; ++k) {
    batch.listed[k] = first + k * args.step < args.count;
    const u32 position = batch.listed[k] ? first + k * args.step : first;
    batch.dst[k] = slot_at(args.dst, position);
    batch.src[k] = slot_at(args.src, position);
    batch.valid[k] = batch.listed[k] & (batch.dst[k] < args.dst.slots) & (batch.src[k] < args.src.slots);
    batch.any_valid |= batch.valid[k];
  }
  return batch;
}

// Copies one column of a strand, for the indices from `first`.
LS_DEVICE void copy_column(const Args& args, const Strand& strand, u64 column, u32 first) {
  const Place dst = strand.dst, src = strand.src;
  const u64 dst_column = column_address(strand, dst, column), src_column = column_address(strand, src, column);
  const u64 staged_column = strand.plane_start * args.count + strand.plane_offset + column * sizeof(UNIT);
  const u64 plane_width = strand.plane_width;

  for (; first < args.count; first += DEPTH * args.step) {
    const Batch batch = batch_at(args, first);
    if (!STAGED && !batch.any_valid) continue;

    UNIT values[DEPTH];
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      // The copy engine cannot skip a row, so it is given the bytes that are there already.
      const bool keeps = STAGED && !batch.valid[k];
      const u64 from = keeps ? in_slot(dst, dst_column, batch.dst[k]) : in_slot(src, src_column, batch.src[k]);
      if (STAGED ? batch.listed[k] : batch.valid[k]) values[k] = ls::load_once(on_device<UNIT>(args, from));
    }
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      if (STAGED && batch.listed[k]) {
        *reinterpret_cast<UNIT*>(args.staging + staged_column + (first + k * args.step) * plane_width) = values[k];
      } else if (!STAGED && batch.valid[k]) {
        ls::store_once(on_device<UNIT>(args, in_slot(dst, dst_column, batch.dst[k])), values[k]);
      }
    }
  }
}

LS_KERNEL(copy_rows, Args, 1024) {
  report_bad_indices(args);
  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    if (args.columns_across) {
      const u64 column = args.first_across + item % args.columns_across;
      if (column < args.first_column || column >= args.end_column) continue;
      const Strand& strand = strand_of(args, column);
      copy_column(args, strand, column - strand.first_column, item / args.columns_across);
    } else {
      const Strand& strand = strand_of(args, args.first_column + item / args.step);
      const u64 within = item - (strand.first_column - args.first_column) * args.step;
      copy_column(args, strand, within % strand.columns, within / strand.columns);
    }
  }
}
