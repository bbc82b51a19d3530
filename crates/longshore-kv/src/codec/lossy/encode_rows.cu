// Encodes rows into a pool, or into staging memory.

#include "lossy.cuh"

constexpr u32 WHOLE_BITS = 13;     // of a tile's largest value, as an integer; 64 squares then just fit in 32
constexpr u32 FRACTION_BITS = 22;  // of the factor that turns a mixed value into its position
constexpr u32 POSITIONS = 256;     // they count in halves of a level

LS_DEVICE u32 larger(u32 a, u32 b) { return a > b ? a : b; }
LS_DEVICE u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
LS_DEVICE u32 size_of(i32 value) { return value < 0 ? -value : value; }

LS_DEVICE u32 largest_in_tile(u32 own) {
#pragma unroll
  for (u32 distance = 1; distance < TILE_LANES; distance *= 2)
    own = larger(own, ls::shuffle(own, ls::lane() ^ distance));
  return own;
}

LS_DEVICE u32 sum_in_tile(u32 own) {
#pragma unroll
  for (u32 distance = 1; distance < TILE_LANES; distance *= 2) own += ls::shuffle(own, ls::lane() ^ distance);
  return own;
}

// The magnitude that is nearest to a position, above its number.
LS_DEVICE u32 nearest_to(u32 position) {
  u32 number = 0;
#pragma unroll
  for (u32 n = 1; BITS < 8 && n < MAGNITUDES; ++n) number += position >= magnitude_of(n - 1) + magnitude_of(n);
  return magnitude_of(number) << 8 | number;
}

// Finite, +infinity, -infinity or NaN.
LS_DEVICE u32 kind_of(u32 bits) {
  const u32 magnitude = bits % SIGN;
  if (bits == NOT_A_NUMBER || magnitude == NOT_A_NUMBER || magnitude > HIGHEST + 1) return 3;
  return magnitude > HIGHEST ? 1 + bits / SIGN : 0;
}

LS_DEVICE Share encode(const Group (&groups)[2], const u16* nearest) {
  u32 words[sizeof groups / 4];
  memcpy(words, groups, sizeof words);
  const auto raw = [&](u32 n) { return words[n * VALUE_BYTES / 4] >> n * VALUE_BYTES % 4 * 8 & (2 * SIGN - 1); };

  // Turn the values into integers, on the exponent of the largest.
  u32 largest = 0;
#pragma unroll
  for (u32 n = 0; n < LANE_VALUES; ++n)
    largest = larger(largest, NOT_A_NUMBER == SIGN && raw(n) == SIGN ? SIGN : raw(n) % SIGN);
  largest = largest_in_tile(largest);
  const u32 top = larger(largest >> MANTISSA_BITS, 1);
  i32 values[LANE_VALUES];
  u32 energy = 0;
#pragma unroll
  for (u32 n = 0; n < LANE_VALUES; ++n) {
    const u32 exponent = larger(raw(n) % SIGN >> MANTISSA_BITS, 1);
    const u32 significand = raw(n) % SIGN - ((exponent - 1) << MANTISSA_BITS);
    const i32 size = significand << (WHOLE_BITS - 1 - MANTISSA_BITS) >> smaller(top - exponent, 31);
    values[n] = (raw(n) >= SIGN) != is_flipped(n) ? -size : size;
    energy += size * size;
  }
  energy = sum_in_tile(energy);
  mix(values);

  // With 8 bits the largest mixed value sets the levels, and with fewer their deviation does.
  u32 widest = 0;
#pragma unroll
  for (u32 n = 0; n < LANE_VALUES; ++n) widest = larger(widest, size_of(values[n]));
  const float gauge = BITS == 8 ? float(largest_in_tile(widest)) : sqrtf(float(energy));
  const u32 factor = float(u32(GAUGE_LEVEL) << (FRACTION_BITS + 1)) / (gauge > 1 ? gauge : 1);
  u32 codes[LANE_VALUES], product = 0;
#pragma unroll
  for (u32 n = 0; n < LANE_VALUES; ++n) {
    const u32 position = smaller(size_of(values[n]) * factor >> FRACTION_BITS, POSITIONS - 1);
    const u32 number = BITS == 8 ? (position + 1) / 2 : nearest[position] & 255;
    codes[n] = values[n] >= 0 ? number : BITS == 8 ? -number : number | 1 << (BITS - 1);
    product += size_of(values[n]) * (BITS == 8 ? number : nearest[position] >> 8);
  }

  // This scale leaves the error at right angles to the values.
  const u32 fitted = bits_as<u32>(float(energy) / float(larger(sum_in_tile(product), 1))) + (1 << (SCALE_SHIFT - 1));
  i32 scale = i32(fitted >> SCALE_SHIFT) + (i32(top) - i32(BIAS + WHOLE_BITS - 1)) * 256;
  if (energy == 0 || scale < 256) scale = 0;
  if (largest > HIGHEST) {
    scale = NOT_FINITE;
#pragma unroll
    for (u32 n = 0; n < LANE_VALUES; ++n) codes[n] = kind_of(raw(n));
  }

  constexpr u32 WIDTH = BITS == 8 ? 8 : 4;
  u32 packed[sizeof(Codes) / 4] = {}, fifths = 0;
#pragma unroll
  for (u32 n = 0; n < LANE_VALUES; ++n) {
    packed[stored_as(n) * WIDTH / 32] |= (codes[n] & ((1 << WIDTH) - 1)) << stored_as(n) * WIDTH % 32;
    fifths |= (codes[n] >> 4 & 1) << stored_as(n);
  }
  Share share = {{}, u16(fifths), u16(scale)};
  memcpy(&share.codes, packed, sizeof packed);
  return share;
}

LS_KERNEL(encode_rows, StagedTask, 1024) {
  report_bad_indices(args);
  __shared__ u16 nearest[POSITIONS];
  for (u32 position = threadIdx.x; position < POSITIONS; position += blockDim.x)
    nearest[position] = nearest_to(position);
  __syncthreads();

  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    const Job job = job_of(args, item);
    const Place& cache = job.strand.src;

    // One row at a time: encoding takes all the registers, and the cache is near.
#pragma unroll 1
    for (u32 k = 0; k < DEPTH; ++k) {
      const Row row = row_of(args, job, k);
      const u64 from = in_slot(cache, column_address(job.strand, cache, job.tile), row.valid ? row.src_slot : 0);
      const auto group = ls::ahead<2>([&](u32 half) { return group_at(args, from, half); });
      const Group groups[2] = {ls::load_once(group(0)), ls::load_once(group(1))};
      Share share = encode(groups, nearest);

      // The copy engine cannot skip a row, so it is given the bytes that are there already.
      if (STAGED && row.bad)
        share = load_share(share_in_pool(args, job, job.strand.dst, slot_at(args.dst, row.position)));
      if (!row.valid && !(STAGED && row.bad)) continue;
      const SharePointers to =
          STAGED ? share_in_staging(args, job, row.position) : share_in_pool(args, job, job.strand.dst, row.dst_slot);
      ls::store_once(to.codes, share.codes);
      if (BITS == 5) ls::store_once(to.fifths, share.fifths);
      if (lane_in_tile() == 0) ls::store_once(to.scale, share.scale);
    }
  }
}
