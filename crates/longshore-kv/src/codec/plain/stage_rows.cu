// Gathers a chunk of rows from the cache into staging memory, or scatters it from there.
//
// It runs between the model's kernels, so it is wide and over in microseconds: a thread moves one
// column of DEPTH rows. A chunk is some MiB, so all but addresses fits in 32 bits.

#include "strands.cuh"

LS_KERNEL(stage_rows, StagedTask, 1024) {
  report_bad_indices(args);
  const Staging& staging = args.staging;
  const IndexList &cache_list = OUTWARD ? args.src : args.dst, &host_list = OUTWARD ? args.dst : args.src;

  for (u64 item = ls::grid_thread(); item < args.items; item += ls::grid_threads()) {
    // Neighbouring threads go along a row, and then down the slots of its strand.
    const Strand& strand = strand_of(args, args.first_column + u32(item) / args.step);
    const u32 within = item - (strand.first_column - args.first_column) * args.step, columns = strand.columns;
    const u32 column = within % columns, first = within / columns;

    const Place cache = OUTWARD ? strand.src : strand.dst, host = OUTWARD ? strand.dst : strand.src;
    const u64 in_cache = column_address(strand, cache, column), in_host = column_address(strand, host, column);
    const StagedPlace place = staging.places[strand.strip - staging.first_strip];
    const u32 in_staging = place.offset + strand.strip_offset + u32(in_host - host.base);

    // Past the end of the list a thread loads its first row again, so that no load has a condition.
    UNIT *from[DEPTH], *to[DEPTH];
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      const bool listed = first + k * args.step < args.count;
      const u32 position = listed ? first + k * args.step : first;
      const u32 unit = position / staging.unit_slots, in_unit = position % staging.unit_slots;
      UNIT* const staged =
          reinterpret_cast<UNIT*>(staging.memory + (in_staging + unit * place.pitch + in_unit * u32(host.slot_stride)));
      const u64 slot = slot_at(cache_list, position);
      const bool valid = slot < cache_list.slots;

      u64 row = in_slot(cache, in_cache, slot);
      // The copy engine cannot skip a row, so it is given the bytes that are there already.
      if (OUTWARD && !valid) row = in_slot(host, in_host, slot_at(host_list, position));
      from[k] = OUTWARD ? on_device<UNIT>(args, row) : staged;
      to[k] = OUTWARD ? staged : on_device<UNIT>(args, row);
      if (!listed || (!OUTWARD && !valid)) to[k] = nullptr;
    }

    UNIT values[DEPTH];
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) values[k] = ls::load_once(from[k]);
    ls::await_loads();
#pragma unroll
    for (u32 k = 0; k < DEPTH; ++k) {
      if (to[k]) ls::store_once(to[k], values[k]);
    }
  }
}
