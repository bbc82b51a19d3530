// A running sum across tiles, in one launch.
//
// Tiles are handed out by ticket, so a tile only ever waits for blocks that are already running.
// `scan` starts as zeros: the ticket counter, then a word for each tile.

LS_DEVICE u32 take_tile(u32* scan) {
  __shared__ u32 ticket;
  __syncthreads();
  if (threadIdx.x == 0) ticket = atomicAdd(scan, 1u);
  __syncthreads();
  return ticket;
}

// The sum of `total` over all earlier tiles.
//
// Tiles come in rounds of THREADS. Each posts its own total, except that the last of a round posts
// the sum so far. So one load by each thread fetches everything that a tile needs.
LS_DEVICE u32 sum_of_earlier_tiles(u32* scan, u32 tile, u32 total) {
  volatile u32* posts = scan + 1;  // a sum plus one; zero until it is known
  const u32 place = tile % THREADS;
  const bool ends_round = place == THREADS - 1;
  if (threadIdx.x == 0 && !ends_round) posts[tile] = total + 1;

  u32 post = 1;
  if (threadIdx.x <= place && threadIdx.x < tile) {
    do post = posts[tile - 1 - threadIdx.x];
    while (post == 0);
  }
  const u32 before = block_sums(post - 1).total;
  if (threadIdx.x == 0 && ends_round) posts[tile] = before + total + 1;
  return before;
}
