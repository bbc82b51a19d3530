// Encodes rows into a pool, or into staging memory. Blocks go straight to the reserve either way.

#include "exact.cuh"

constexpr u32 FEWEST_ZEROS = 4;  // that pay for a rank of their own

struct Writer {
  u32* stream;  // zeroed; null for a lane with no row, and where only the length is wanted
  u32 position;  // in bits; the same for all of a cell's lanes

  __device__ void put(u32 bit, u32 bits) const {
    if (!stream || !bits) return;
    atomicOr(stream + bit / 32, bits << bit % 32);
    atomicOr(stream + bit / 32 + 1, __funnelshift_l(bits, 0, bit));
  }

  // The next level, for the values in `mask`: the whole cell's low bits, and then its high ones.
  __device__ void level(u32 mask, Digits digits) {
    const Sums counts = sum_in_cell(__popc(mask));
    u32 low = 0, high = 0;
    for (u32 next = 1; stream && mask; mask &= mask - 1, next <<= 1) {
      if (digits.low & mask & -mask) low |= next;
      if (digits.high & mask & -mask) high |= next;
    }
    put(position + counts.before, low);
    put(position + counts.all + counts.before, high);
    position += 2 * counts.all;
  }

  __device__ void outliers(u32 mask, const u32 (&planes)[8]) {
    const Sums counts = sum_in_cell(__popc(mask));
    for (u32 bit = position + 8 * counts.before; stream && mask; mask &= mask - 1, bit += 8) {
      u32 exponent = 0;
#pragma unroll
      for (u32 n = 0; n < 8; ++n) exponent |= planes[n] & mask & -mask ? 1 << n : 0;
      put(bit, exponent);
    }
    position += 8 * counts.all;
  }
};

LS_DEVICE u32 sum_in_tile(u32 own) { return own + ls::shuffle(own, ls::lane() ^ 1); }

LS_DEVICE void split(const Bytes16 (&groups)[4], u32 (&mantissas)[8], u32 (&planes)[8]) {
  u32 pairs[4][4];
  memcpy(pairs, groups, sizeof pairs);
#pragma unroll
  for (u32 n = 0; n < 8; ++n) {
    const u32 first = pairs[n / 2][n % 2 * 2], second = pairs[n / 2][n % 2 * 2 + 1];
    mantissas[n] = blend(0x7f7f7f7f, __byte_perm(first, second, 0x6420), __byte_perm(first, second, 0x7531));
  }
#pragma unroll
  for (u32 n = 0; n < 4; ++n) {
    const u32 lower = __byte_perm(pairs[0][n] >> 7, pairs[1][n] >> 7, 0x6240);
    const u32 upper = __byte_perm(pairs[2][n] >> 7, pairs[3][n] >> 7, 0x6240);
    planes[2 * n] = __byte_perm(lower, upper, 0x5410), planes[2 * n + 1] = __byte_perm(lower, upper, 0x7632);
  }
  transpose(planes);
}

// Writes all but the marks of blocks, and returns the digits of the first level.
LS_DEVICE Digits write_exponents(const u32 (&planes)[8], Writer& writer) {
  // The mean of the exponents that are not 0, less an eighth, gets the rank 6.
  u32 zeros = ~0u, sum = 0, ranks[8];
#pragma unroll
  for (u32 n = 0; n < 8; ++n) zeros &= ~planes[n], sum += __popc(planes[n]) << n, ranks[n] = planes[n];
  sum = sum_in_tile(sum << 8 | __popc(~zeros));
  const u32 count = sum % 256, middle = count ? (sum / 256 * 8 - count) / (8 * count) : 0;
  const u32 floor = middle > LOWEST_FLOOR + 6 ? smaller(middle - LOWEST_FLOOR - 6, WIDE - 1) : 0;
  add(ranks, -(LOWEST_FLOOR + floor), 0);

  // Zeros take that rank, and push the lower ones down.
  const u32 has_zeros = 64 - count >= FEWEST_ZEROS ? ~0u : 0;
  const u32 far = ranks[4] | ranks[5] | ranks[6] | ranks[7];
  u32 borrow = has_zeros & ~(far | ranks[3] | (ranks[0] & ranks[1] & ranks[2]));
#pragma unroll
  for (u32 n = 0; n < 3; ++n) ranks[n] ^= borrow, borrow &= ranks[n];
  zeros &= has_zeros;
  const u32 outliers = (far | borrow | (ranks[3] & ranks[2])) & ~zeros;

  // On level L the digits 0 and 1 are the ranks 6 - 2L and 7 - 2L, and 2 is 8 + L.
  const Digits last = {ranks[0] & ~ranks[3] & ~zeros, ranks[3] & ~zeros};
  const u32 odd = blend(ranks[3], ranks[0], ~ranks[1]) & ~zeros, deep = blend(ranks[3], ranks[1], ~ranks[2]) & ~zeros;
  const u32 reached[LEVELS + 1] = {~0u, odd | deep | outliers, deep | outliers, (odd & deep) | outliers, outliers};
  const u32 bits = 2 * (__popc(reached[1]) + __popc(reached[2]) + __popc(reached[3])) + 8 * __popc(outliers);
  const bool is_wide = sum_in_tile(bits) > WIDE_BITS;
  const auto digits = [&](u32 level) {
    return is_wide ? Digits{planes[2 * level], planes[2 * level + 1]}
                   : Digits{last.low | reached[level + 1], last.high | reached[level + 1]};
  };

  if (lane_in_cell() % 2 == 0) writer.put(lane_in_cell() / 2 * 8, is_wide ? WIDE : floor | (NO_ZEROS & ~has_zeros));
#pragma unroll
  for (u32 level = 1; level < LEVELS; ++level) writer.level(is_wide ? ~0u : reached[level], digits(level));
  writer.outliers(is_wide ? 0 : outliers, planes);
  return digits(0);
}

// Moves the end of a cell's stream to blocks, and leaves their names and marks in it.
LS_DEVICE void write_blocks(const Reach& reserve, u32 blocks, u64 extras_in_pool, u32* stream) {
  const u32 nth = lane_in_cell();
  u32 number = ~0u;
  // Only rows that changed after they were measured outgrow a ration. The host sees that in the tally.
  if (nth < blocks && (reserve.ration == ~u64(0) || atomicAdd(reserve.taken + 1, 1u) < reserve.ration)) {
    const u32 taken = atomicAdd(reserve.taken, 1u);
    if (taken < reserve.free_count) number = reserve.free[taken];
  }
  if (number < reserve.blocks)
    ls::store_once(block_at(reserve, number).owner, extras_in_pool + naming_word(nth) * sizeof(u32) - reserve.pool);
#pragma unroll
  for (u32 turn = 0; turn < 2; ++turn) {
    const Quarter quarter = quarter_of(reserve, blocks, number, turn);
    if (!quarter.bytes) continue;
    u32 words[4];
#pragma unroll
    for (u32 n = 0; n < 4; ++n) words[n] = stream[smaller(quarter.first_word + n, LONGEST_STREAM)];
    Bytes16 bytes;
    memcpy(&bytes, words, sizeof bytes);
    ls::store_once(quarter.bytes, bytes);
  }
  ls::sync_wave();
  if (nth < blocks) {
    stream[naming_word(nth)] = number + 1;
    atomicOr(stream + nth / 4, HAS_BLOCK << nth % 4 * 8);
  }
  ls::sync_wave();
}

LS_KERNEL(shrink_rows, Args, 1024) {
  report_bad_indices(args);
  u32* const stream = stream_of_cell();
  u32 moved = 0;

  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    const Job job = job_of(args, item);
    const u64 from = values_in_cache(job, job.strand.src, job.valid ? job.src_slot : 0);
    const auto group = ls::ahead<4>([&](u32 nth) { return group_at(args, from, nth); });
    const Bytes16 groups[4] = {ls::load_once(group(0)), ls::load_once(group(1)), ls::load_once(group(2)),
                               ls::load_once(group(3))};
    ls::await_loads();
    const bool writes = job.valid && !args.reserve.only_counts;
    ls::sync_wave();
    for (u32 word = lane_in_cell(); writes && word <= LONGEST_STREAM; word += CELL_LANES) stream[word] = 0;
    ls::sync_wave();

    u32 mantissas[8], planes[8];
    split(groups, mantissas, planes);
    Writer writer = {writes ? stream : nullptr, 8 * CELL_TILES};
    const Digits first = write_exponents(planes, writer);
    ls::sync_wave();

    // A block's name takes a word of the extras.
    const u32 words = job.valid ? (writer.position + 31) / 32 : 0;
    const u32 blocks = words > EXTRA_WORDS ? (words - EXTRA_WORDS + BLOCK_WORDS - 2) / (BLOCK_WORDS - 1) : 0;
    moved += lane_in_cell() < blocks;
    if (args.reserve.only_counts) continue;
    const Record in_pool = record_in_pool(job, job.strand.dst, job.dst_slot);
    if (ls::ballot(blocks)) write_blocks(args.reserve, blocks, in_pool.extras, stream);

    Share share = {{}, u64(first.high) << 32 | first.low};
    memcpy(share.mantissas, mantissas, sizeof mantissas);
    u32 extras[2] = {stream[extra_word(0)], stream[extra_word(1)]};
    // The copy engine cannot skip a row, so it is given the bytes that are there already.
    if (STAGED && job.bad) share = load_record(args, in_pool, extras);
    if (!job.valid && !(STAGED && job.bad)) continue;

    const Record record = STAGED ? record_in_staging(args, job) : in_pool;
#pragma unroll
    for (u32 nth = 0; nth < 2; ++nth) {
      ls::store_once(codes_at<Bytes16>(args, record, nth), share.mantissas[nth]);
      if (nth * CELL_LANES + lane_in_cell() < EXTRA_WORDS) ls::store_once(extra_at(args, record, extra_word(nth)), extras[nth]);
    }
    ls::store_once(codes_at<u64>(args, record, 2), share.digits);
  }
  report_blocks(args, moved);
}
