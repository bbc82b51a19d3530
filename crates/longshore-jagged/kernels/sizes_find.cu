// Finds each feature's largest id plus one. A negative id gives a size that no index type holds.

#include "tile.cuh"
#include "offsets.cuh"
#include "sizes.cuh"

// The offsets may be wrong, and are only now being checked. Whatever they hold, this is a feature.
LS_DEVICE u32 feature_at(const SizeArgs& args, u32 position, u32 from) {
  const auto started = [&](u32 t) { return args.offsets[t * args.batch_size] <= Offset(position); };
  if (from + 1 == args.feature_count || !started(from + 1)) return from;
  return partition_point(from + 2, args.feature_count, started) - 1;
}

LS_DEVICE void record(const SizeArgs& args, u32 feature, u64 size) {
  if (size > args.sizes[feature]) atomicMax(args.sizes + feature, size);
}

// Each wave reads one long run of ids, so it seldom has to look for a feature or record a size.
LS_DEVICE void measure(const SizeArgs& args, u32 job) {
  const u64 begin = u64(span_start(job)) * args.run;
  if (begin >= args.id_count) return;
  const u32 end = u32(lesser<u64>(begin + u64(SPAN) * args.run, args.id_count));

  u32 feature = 0;
  Offset feature_end = args.offsets[args.batch_size];
  u64 size = 0;
  for (u32 first = u32(begin) + ls::lane(); first < end; first += SPAN) {
    Index id[EACH];
    FOR_EACH(k) id[k] = first + k * ls::WAVE < end ? ls::load_once(args.ids + first + k * ls::WAVE) : 0;
    FOR_EACH(k) {
      const u32 i = first + k * ls::WAVE;
      if (i >= end) continue;
      if (Offset(i) >= feature_end) {
        if (size) record(args, feature, size);
        size = 0;
        feature = feature_at(args, i, lesser(feature + 1, args.feature_count - 1));
        feature_end = args.offsets[(feature + 1) * args.batch_size];
      }
      size = greater(size, lesser(as_unsigned(id[k]), INDEX_MAX) + 1);
    }
  }

  const bool with_first_lane = feature == ls::shuffle(feature, 0);
  u64 shared_size = with_first_lane ? size : 0;
  UNROLLED for (u32 step = 1; step < ls::WAVE; step *= 2) {
    shared_size = greater(shared_size, ls::shuffle(shared_size, ls::lane() ^ step));
  }
  if (ls::lane() == 0 || !with_first_lane) record(args, feature, with_first_lane ? shared_size : size);
}

LS_KERNEL(sizes_find, SizeArgs, THREADS) {
  const u32 samples = args.feature_count * args.batch_size;
  const u32 id_jobs = (tiles_of(args.id_count) + args.run - 1) / args.run;
  for (u32 job = blockIdx.x; job < id_jobs + tiles_of(samples); job += gridDim.x) {
    if (job < id_jobs) {
      measure(args, job);
    } else {
      find_falls(args.offsets, samples, job - id_jobs, [&](u32) { args.sizes[args.feature_count] = 1; });
    }
  }
}
