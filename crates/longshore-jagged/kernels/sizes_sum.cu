// Writes the running sum of the sizes, and tells the host whether the input was valid. One block.

#include "tile.cuh"
#include "sizes.cuh"

LS_KERNEL(sizes_sum, SizeArgs, THREADS) {
  const u32 features = args.feature_count;
  bool bad = args.offsets[0] != 0 || args.offsets[features * args.batch_size] != Offset(args.id_count);
  u64 so_far = 0;
  for (u32 round = 0; round <= features; round += THREADS) {
    const u32 t = round + threadIdx.x;
    const u64 size = t <= features ? args.sizes[t] : 0;
    const Sums<u64> sums = block_sums(size);
    const u64 base = so_far + sums.before;
    so_far += sums.total;
    if (t > features) continue;

    // No size passes 2^63, so the first sum that is too large has not yet wrapped.
    bad |= t == features ? size != 0 : base + size > INDEX_MAX;
    args.sizes[t] = 0;
    args.out_bases[t] = Index(base);
    args.out_groups[t] = Index(t);
  }
  const bool any_bad = block_sums(u32(bad)).total;
  if (threadIdx.x == 0) *static_cast<volatile i64*>(args.verdict) = any_bad;
}
