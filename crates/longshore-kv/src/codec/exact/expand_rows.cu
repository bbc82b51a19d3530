// Decodes rows from a pool, or from staging memory. The pool's bytes choose a block of the reserve and
// a word of a stream, and each choice is bounded, so damage gives wrong values and nothing worse.

#include "exact.cuh"

struct Reader {
  const u32* stream;
  u32 position;  // in bits; the same for all of a cell's lanes

  __device__ u32 bits_at(u32 bit) const {
    const u32 word = smaller(bit / 32, LONGEST_STREAM - 1);
    return __funnelshift_r(stream[word], stream[word + 1], bit);
  }

  // The next level, for the values in `mask`: the whole cell's low bits, and then its high ones.
  __device__ Digits level(u32 mask) {
    const Sums counts = sum_in_cell(__popc(mask));
    u32 low = bits_at(position + counts.before), high = bits_at(position + counts.all + counts.before);
    position += 2 * counts.all;
    Digits digits = {0, 0};
    for (; mask; mask &= mask - 1, low >>= 1, high >>= 1) {
      digits.low |= (low & 1) * (mask & -mask);
      digits.high |= (high & 1) * (mask & -mask);
    }
    return digits;
  }

  __device__ void outliers(u32 mask, u32 (&planes)[8]) const {
    for (u32 bit = position + 8 * sum_in_cell(__popc(mask)).before; mask; mask &= mask - 1, bit += 8) {
      const u32 exponent = bits_at(bit);
#pragma unroll
      for (u32 n = 0; n < 8; ++n) planes[n] = blend(mask & -mask, everywhere(exponent, n), planes[n]);
    }
  }
};

LS_DEVICE u32 header_of(const u32* stream, u32 tile) { return stream[tile / 4] >> tile % 4 * 8 & 255; }

LS_DEVICE void read_exponents(const u32* stream, Digits last, u32 (&planes)[8]) {
  const u32 header = header_of(stream, lane_in_cell() / 2), wide = -u32(header % FLOORS == WIDE);
  Reader reader = {stream, 8 * CELL_TILES};
  u32 whole[8] = {last.low, last.high}, reached[LEVELS];
#pragma unroll
  for (u32 level = 1; level < LEVELS; ++level) {
    reached[level] = wide | (last.low & last.high);
    const Digits next = reader.level(reached[level]);
    whole[2 * level] = next.low, whole[2 * level + 1] = next.high;
    last = {blend(reached[level], next.low, last.low), blend(reached[level], next.high, last.high)};
  }

  // On level L the digits 0 and 1 are the ranks 6 - 2L and 7 - 2L, and 2 is 8 + L.
  const u32 odd = reached[1] ^ reached[2] ^ reached[3], deep = reached[2];
  u32 ranks[8] = {blend(last.high, odd, last.low), blend(last.high, deep, ~odd), ~last.high & ~deep, last.high};
  const u32 has_zeros = header & NO_ZEROS ? 0 : ~0u, zeros = has_zeros & ~(reached[1] | last.low | last.high);
  add(ranks, LOWEST_FLOOR + header % FLOORS, has_zeros & reached[1] & ~last.high);
#pragma unroll
  for (u32 n = 0; n < 8; ++n) planes[n] = blend(wide, whole[n], ranks[n] & ~zeros);
  reader.outliers(~wide & last.low & last.high, planes);
}

// Brings a cell's blocks into its stream. Returns true in as many of its lanes as it has blocks.
LS_DEVICE bool read_blocks(const Reach& reserve, const Job& job, u32* stream) {
  const bool is_marked = job.valid && lane_in_cell() % 2 == 0 && header_of(stream, lane_in_cell() / 2) & HAS_BLOCK;
  const u64 marked = ls::ballot(is_marked);
  if (!marked) return false;
  const u32 in_cell = u32(marked >> (ls::lane() - lane_in_cell())) & u32((u64(1) << CELL_LANES) - 1);
  const u32 blocks = smaller(__popc(in_cell), MOST_BLOCKS), nth = lane_in_cell();
  const u32 number = nth < blocks ? stream[naming_word(nth)] - 1 : ~0u;
  const Quarter quarters[2] = {quarter_of(reserve, blocks, number, 0), quarter_of(reserve, blocks, number, 1)};
  Bytes16 loaded[2];
  ls::await_loads();
#pragma unroll
  for (u32 turn = 0; turn < 2; ++turn)
    if (quarters[turn].bytes) loaded[turn] = ls::load_once(quarters[turn].bytes);
  ls::await_loads();
  ls::sync_wave();
#pragma unroll
  for (u32 turn = 0; turn < 2; ++turn) {
    if (!quarters[turn].bytes) continue;
    u32 words[4];
    memcpy(words, &loaded[turn], sizeof words);
#pragma unroll
    for (u32 n = 0; n < 4; ++n) stream[smaller(quarters[turn].first_word + n, LONGEST_STREAM)] = words[n];
  }
  ls::sync_wave();
  return nth < blocks;
}

LS_KERNEL(expand_rows, Args, 1024) {
  report_bad_indices(args);
  u32* const stream = stream_of_cell();
  u32 blocks = 0;

  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    const Job job = job_of(args, item);
    const u64 to = values_in_cache(job, job.strand.dst, job.dst_slot);
    const Record record =
        STAGED ? record_in_staging(args, job) : record_in_pool(job, job.strand.src, job.valid ? job.src_slot : 0);
    u32 extras[2];
    const Share share = load_record(args, record, extras);

    ls::sync_wave();
#pragma unroll
    for (u32 nth = 0; nth < 2; ++nth)
      if (job.valid && nth * CELL_LANES + lane_in_cell() < EXTRA_WORDS) stream[extra_word(nth)] = extras[nth];
    ls::sync_wave();
    blocks += read_blocks(args.reserve, job, stream);

    u32 exponents[8], mantissas[8];
    read_exponents(stream, {u32(share.digits), u32(share.digits >> 32)}, exponents);
    transpose(exponents);
    memcpy(mantissas, share.mantissas, sizeof mantissas);
#pragma unroll
    for (u32 group = 0; group < 4; ++group) {
      u32 pairs[4];
#pragma unroll
      for (u32 n = 0; n < 4; ++n) {
        // A value's byte goes in both its halves, of which one gives the sign and the other the mantissa.
        const u32 doubled = __byte_perm(mantissas[2 * group + n / 2], 0, n % 2 ? 0x3322 : 0x1100);
        const u32 two = __byte_perm(exponents[2 * n], exponents[2 * n + 1], 0x0400 + 0x0101 * group);
        pairs[n] = blend(0x7f807f80, two << 7, doubled);
      }
      Bytes16 values;
      memcpy(&values, pairs, sizeof values);
      if (job.valid) ls::store_once(group_at(args, to, group), values);
    }
  }
  report_blocks(args, blocks);
}
