// Moves the rows of many buffers all the way, in one launch.
//
// Blocks are few, so the link's latency must be hidden by many loads being in flight together.
//
//   UNIT    is the widest type that every address and length is a multiple of
//   DEPTH   the rows that a thread has in flight

#include "strands.cuh"

// The slots that a thread moves next.
struct Batch {
  u64 dst[DEPTH], src[DEPTH];
  bool valid[DEPTH];  // the position is not past the end, and both of its indices are in range
  // Test this before the rows are loaded. That keeps the compiler from moving an index's load behind
  // a row's: a wave's loads return in order, so it would wait for the link, and the next row with it.
  bool any_valid;
};

LS_DEVICE Batch batch_at(const Task& task, u32 first) {
  Batch batch;
  batch.any_valid = false;
#pragma unroll
  for (u32 k = 0; k < DEPTH; ++k) {
    const bool listed = first + k * task.step < task.count;
    const u32 position = listed ? first + k * task.step : first;
    batch.dst[k] = slot_at(task.dst, position);
    batch.src[k] = slot_at(task.src, position);
    batch.valid[k] = listed & (batch.dst[k] < task.dst.slots) & (batch.src[k] < task.src.slots);
    batch.any_valid |= batch.valid[k];
  }
  return batch;
}

// Loads that share a register would wait for each other.
template <typename T> __device__ T whole_register(T);
__device__ u32 whole_register(u8);
__device__ u32 whole_register(u16);

// Copies one column of a strand, for the indices from `first`.
LS_DEVICE void copy_column(const Task& task, const Strand& strand, u64 column, u32 first) {
  const Place dst = strand.dst, src = strand.src;
  const u64 dst_column = column_address(strand, dst, column), src_column = column_address(strand, src, column);

  for (; first < task.count; first += DEPTH * task.step) {
    const Batch batch = batch_at(task, first);
    if (!batch.any_valid) continue;

    decltype(whole_register(UNIT())) values[DEPTH];
    const auto from = ls::ahead<DEPTH>([&](u32 k) {
      return on_device<UNIT>(task, in_slot(src, src_column, batch.src[k]));
    });
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      if (batch.valid[k]) values[k] = ls::load_once(from(k));
    }
    const auto to = ls::ahead<DEPTH>([&](u32 k) {
      return on_device<UNIT>(task, in_slot(dst, dst_column, batch.dst[k]));
    });
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      if (batch.valid[k]) ls::store_once(to(k), UNIT(values[k]));
    }
  }
}

LS_KERNEL(copy_rows, Task, 1024) {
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
