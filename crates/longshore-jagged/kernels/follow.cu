// Gives each hashed id the rank of its owner, and leaves the hash table empty for the next call.

#include "tile.cuh"
#include "unique.cuh"

LS_KERNEL(follow, Args, THREADS) {
  if (args.state->hashed == 0) return;
  const u32 ranked = failed(args) ? 0 : args.id_count;
  for (u32 tile = blockIdx.x; tile < tiles_of(args.id_count); tile += gridDim.x) {
    u32 code[EACH], rank[EACH];
    FOR_EACH(k) code[k] = ls::load_once(args.codes + lesser(item(tile, k), args.id_count - 1));
    FOR_EACH(k) code[k] = item(tile, k) < ranked ? code[k] : 0;
    FOR_EACH(k) rank[k] = code[k] & HASHED ? args.numbers[code[k] ^ HASHED] : 0;
    if (args.ranks) {
      FOR_EACH(k) rank[k] = code[k] & HASHED ? args.ranks[rank[k]] : 0;
    }
    ls::await_loads();
    FOR_EACH(k) {
      const u32 i = item(tile, k);
      if (code[k] & HASHED) ls::store_once(args.out_reverse + i, i64(rank[k]));
      if (i < args.id_count) ls::store_once(reinterpret_cast<u64*>(args.slots) + i, u64(0));
    }
  }
}
