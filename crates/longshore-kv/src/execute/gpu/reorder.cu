// Puts a list of slots that only the GPU can read into the order that a plan takes them in.

#include "strands.cuh"

struct Args {
  IndexList list;
  const u32* order;
  u64* reordered;
  u64 count;
};

LS_KERNEL(reorder, Args, 1024) {
  for (u64 n = ls::grid_thread(); n < args.count; n += ls::grid_threads()) {
    args.reordered[n] = slot_at(args.list, args.order[n]);
  }
}
