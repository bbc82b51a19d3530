// Decodes rows from a pool, or from staging memory. No address depends on the pool's bytes.

#include "lossy.cuh"

constexpr u32 LEVELS = BITS == 8 ? 1 : 1 << BITS;

// What a code of 4 or 5 bits means. Its top bit is the sign.
LS_DEVICE float level_of(u32 code) {
  const float magnitude = magnitude_of(code % MAGNITUDES);
  return code < MAGNITUDES ? magnitude : -magnitude;
}

// The bits of the nearest value of the cache's type. Only the `fnuz` ones are not among the prelude's.
LS_DEVICE u32 bits_nearest_to(float size) {
  if (NOT_A_NUMBER == SIGN) return ls::floats::Format<8 * VALUE_BYTES, MANTISSA_BITS, HIGHEST, BIAS>::narrow(size);
  if (VALUE_BYTES == 2) return MANTISSA_BITS == 7 ? bf16(size).bits : f16(size).bits;
  return MANTISSA_BITS == 3 ? f8e4m3(size).bits : f8e5m2(size).bits;
}

// The nearest finite value, and never -0. Between normal values a tie goes away from zero: a last bit of 1 tips it.
LS_DEVICE u32 narrow(float value, bool flips) {
  constexpr u32 LEAST_NORMAL = (128 - BIAS) << 23;
  const u32 bits = bits_as<u32>(value) & ~(1u << 31);
  u32 magnitude = bits_nearest_to(bits_as<float>(bits | (bits >= LEAST_NORMAL)));
  magnitude = magnitude < HIGHEST ? magnitude : HIGHEST;
  return magnitude && (bits_as<i32>(value) < 0) != flips ? SIGN | magnitude : magnitude;
}

// A code of a tile that is not finite says only what kind of value it was.
LS_DEVICE u32 of_kind(u32 kind) {
  return kind == 0 ? 0 : kind == 3 ? NOT_A_NUMBER : (kind == 2 ? SIGN : 0) | (HIGHEST + 1);
}

LS_DEVICE void decode(const Share& share, const float* levels, Group (&groups)[2]) {
  constexpr u32 WIDTH = BITS == 8 ? 8 : 4;
  u32 words[sizeof(Codes) / 4];
  memcpy(words, &share.codes, sizeof words);
  const auto code = [&](u32 n) {
    const u32 nth = stored_as(n), low = words[nth * WIDTH / 32] >> nth * WIDTH % 32 & ((1 << WIDTH) - 1);
    return BITS == 5 ? low | (share.fifths >> nth & 1) << 4 : low;
  };

  // Floats add twice as fast as integers, and these sums and products are exact.
  float sums[LANE_VALUES];
#pragma unroll
  for (u32 n = 0; n < LANE_VALUES; ++n) sums[n] = BITS == 8 ? float(i8(code(n))) : levels[code(n)];
  mix(sums);

  u32 raw[LANE_VALUES], packed[sizeof groups / 4] = {};
  const float scale = bits_as<float>(u32(share.scale) << SCALE_SHIFT);
#pragma unroll
  for (u32 n = 0; n < LANE_VALUES; ++n) raw[n] = narrow(sums[n] * scale, is_flipped(n));
  if (share.scale >= NOT_FINITE) {
#pragma unroll
    for (u32 n = 0; n < LANE_VALUES; ++n) raw[n] = of_kind(code(n) & 3);
  }
#pragma unroll
  for (u32 n = 0; n < LANE_VALUES; ++n) packed[n * VALUE_BYTES / 4] |= raw[n] << n * VALUE_BYTES % 4 * 8;
  memcpy(groups, packed, sizeof groups);
}

LS_KERNEL(decode_rows, StagedTask, 1024) {
  report_bad_indices(args);
  __shared__ float levels[LEVELS];
  if (threadIdx.x < LEVELS) levels[threadIdx.x] = level_of(threadIdx.x);
  __syncthreads();

  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    const Job job = job_of(args, item);
    const Place pool = job.strand.src, cache = job.strand.dst;
    const u64 in_slot_0 = column_address(job.strand, cache, job.tile);

    SharePointers from[DEPTH];
    u64 to[DEPTH];
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      const Row row = row_of(args, job, k);
      from[k] = STAGED ? share_in_staging(args, job, row.position)
                       : share_in_pool(args, job, pool, row.valid ? row.src_slot : 0);
      to[k] = row.valid ? in_slot(cache, in_slot_0, row.dst_slot) : 0;
    }

    Share shares[DEPTH];
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) shares[k] = load_share(from[k]);
    ls::await_loads();
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      Group groups[2];
      decode(shares[k], levels, groups);
      if (!to[k]) continue;
#pragma unroll
      for (u32 half = 0; half < 2; ++half) ls::store_once(group_at(args, to[k], half), groups[half]);
    }
  }
}
