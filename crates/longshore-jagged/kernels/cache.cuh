// A block's first-come cache in shared memory.
//
// Real ids are skewed: a tenth of a tile may be one id, and atomics on one address in global memory
// queue up. Frequent items come early, so they win the lines; a block combines them there and goes
// to global memory once a line. An item whose line is taken goes there directly.

constexpr u32 LINES = TILE;
constexpr u32 VACANT = ~0u;

// The `k`th of the lines that this thread resets and flushes.
LS_DEVICE u32 own_line(u32 k) { return k * THREADS + threadIdx.x; }

// Claims a line if it is vacant. Returns the tag that it has now.
LS_DEVICE u32 claim(u32* line, u32 tag) {
  const u32 earlier = atomicCAS(line, VACANT, tag);
  return earlier == VACANT ? tag : earlier;
}
