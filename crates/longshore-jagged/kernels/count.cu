// Gives each cell of the bitmap its rank, and reports the number of unique ids or the first fault.

#include "tile.cuh"
#include "scan.cuh"
#include "unique.cuh"

static_assert(TILE >= SHORTEST_SCAN_TILE, "the scan would run out of words");

struct Report {
  i64 unique, fault, place, value, limit;
};

// Turns each table's count of hashed ids into the count before it. Returns their total.
LS_DEVICE u32 sum_hashed(const Args& args) {
  u32 so_far = 0;
  for (u32 round = 0; round <= args.feature_count; round += THREADS) {
    const u32 t = round + threadIdx.x;
    const Sums<u32> sums = block_sums(t <= args.feature_count ? args.first_hashed[t] : 0);
    if (t <= args.feature_count) args.first_hashed[t] = so_far + sums.before;
    so_far += sums.total;
  }
  return so_far;
}

LS_DEVICE Report describe_fault(const Args& args) {
  const u32 kind = args.state->fault >> 32, at = u32(args.state->fault);
  switch (kind) {
    case BAD_BASE:
      return {0, kind, at, args.bases[at], at ? args.bases[at - 1] : 0};
    case BAD_GROUP:
      return {0, kind, at, args.group_starts[at], args.feature_count};
    case BAD_FIRST_OFFSET:
    case BAD_LAST_OFFSET:
      return {0, kind, at, args.offsets[at], args.id_count};
    case FALLING_OFFSET:
      return {0, kind, at, args.offsets[at], args.offsets[at - 1]};
    case GROUP_WITHOUT_SAMPLES:
      return {0, kind, at, 0, 0};
  }
  const u32 feature = feature_at(args, at);
  const Table table = args.tables[feature];
  const Index id = args.ids[at];
  const bool last_table = table.last == args.feature_count - 1;
  const Fault exactly = id < 0 ? NEGATIVE_ID : last_table ? KEY_OVERFLOW : ID_PAST_TABLE;
  return {0, exactly, feature, id, i64(table.largest)};
}

// The host may be watching `unique`, so that comes last.
LS_DEVICE void report(const Args& args, u32 bits, u32 hashed) {
  Report report = {bits + hashed, NO_FAULT, 0, 0, 0};
  if (failed(args)) report = describe_fault(args);
  args.state->hashed = hashed;
  args.state->unique = u32(report.unique);
  Status* to = args.status;
  to->fault = report.fault;
  to->place = report.place;
  to->value = report.value;
  to->limit = report.limit;
  to->hashed = hashed;
  __threadfence_system();
  *static_cast<volatile i64*>(&to->unique) = report.unique;
}

LS_KERNEL(count, Args, THREADS) {
  const u32 cells = args.state->cells, tiles = tiles_of(cells);
  if (blockIdx.x >= tiles) return;
  for (u32 tile; (tile = take_tile(args.cell_scan)) < tiles;) {
    Cell cell[EACH];
    FOR_EACH(k) cell[k] = item(tile, k) < cells ? args.cells[item(tile, k)] : empty_cell();

    u32 before[EACH], in_span = 0, wanted = 0;
    FOR_EACH(k) {
      const u32 set = __popc(cell[k].bits[0]) + __popc(cell[k].bits[1]) + __popc(cell[k].bits[2]);
      const u32 running = ls::wave_prefix_sum(set);
      before[k] = in_span + running - set;
      in_span += ls::shuffle(running, ls::WAVE - 1);
      wanted |= u32(set || cell[k].rank) << k;
    }
    const Sums<u32> spans = block_sums(ls::lane() == ls::WAVE - 1 ? in_span : 0);
    const u32 before_tile = sum_of_earlier_tiles(args.cell_scan, tile, spans.total);
    FOR_EACH(k) {
      if (wanted >> k & 1) args.cells[item(tile, k)].rank = before_tile + spans.before + before[k];
    }

    if (tile == tiles - 1) {
      const u32 hashed = sum_hashed(args);
      if (threadIdx.x == 0) report(args, before_tile + spans.total, hashed);
    }
    if (tiles <= gridDim.x) return;  // every tile has a block of its own
  }
}
