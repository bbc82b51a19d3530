// Checks the tables, gives those that fit a place in the bitmap, and clears it.
//
// The tables live on the device and may change from call to call, so the choice is made here. One
// block writes the plan down. The others repeat just enough of it to know how much to clear.

#include "tile.cuh"
#include "unique.cuh"

// Features that share the next one's table have size 0, and take no cells.
LS_DEVICE u64 size_of(const Args& args, u32 feature) {
  return u64(args.bases[feature + 1]) - u64(args.bases[feature]);
}

LS_DEVICE u32 cells_of(u64 size, u32 largest_dense) {
  return size <= largest_dense ? (u32(size) + CELL_BITS - 1) / CELL_BITS : 0;
}

struct Choice {
  u32 largest_dense;  // larger tables are hashed
  u32 cells;
  bool hashes;  // whether there are any such
};

// Leaves out the largest tables until the rest fit.
LS_DEVICE Choice choose(const Args& args) {
  for (u32 largest = args.cell_capacity * CELL_BITS;; largest /= 2) {
    u64 cells = 0;
    bool hashes = false;
    for (u32 t = threadIdx.x; t < args.feature_count; t += THREADS) {
      cells += cells_of(size_of(args, t), largest);
      hashes |= size_of(args, t) > largest;
    }
    cells = block_sums(cells).total + 1;
    if (cells <= args.cell_capacity) return {largest, u32(cells), __syncthreads_or(hashes) != 0};
  }
}

LS_DEVICE Offset first_id(const Args& args, u32 feature) {
  return args.offsets[first_sample(args, feature)];
}

// Entry `t` of each array, up to the one past the last feature. `mark` names faults of the offsets.
LS_DEVICE bool check(const Args& args, u32 t) {
  const bool first = t == 0, last = t == args.feature_count;
  const Base group = args.group_starts[t];
  const Offset position = first_id(args, t);
  const bool base_ok = args.bases[t] >= (first ? 0 : args.bases[t - 1]);
  const bool group_ok = (first ? group == 0 : group >= args.group_starts[t - 1]) &&
                        (last ? group == Base(t) : group <= Base(args.feature_count));
  const bool position_ok = (first ? position == 0 : position >= first_id(args, t - 1)) &&
                           (!last || position == Offset(args.id_count));
  if (!base_ok) raise(args, BAD_BASE, t);
  if (!group_ok) raise(args, BAD_GROUP, t);
  return base_ok && group_ok && position_ok;
}

LS_DEVICE Table table_of(const Args& args, u32 t, u32 first_cell, u32 largest_dense) {
  const u32 features = args.feature_count;
  const Base base = args.bases[t];
  const auto below = [&](u32 f) { return args.bases[f] < base; };
  const auto shares = [&](u32 f) { return args.bases[f] == base; };
  const u32 begin = t == 0 || below(t - 1) ? t : partition_point(0, t, below);
  const u32 end = shares(t + 1) ? partition_point(t + 1, features, shares) : t + 1;
  const u64 size = size_of(args, end - 1);
  return {u32(first_id(args, begin)),
          u32(first_id(args, end)),
          first_cell,
          size <= largest_dense ? u32(size) : 0,
          end == features ? KEY_MAX - u64(base) : size - 1,
          end - 1};
}

LS_DEVICE Group group_of(const Args& args, u32 t) {
  const Base* starts = args.group_starts;
  const bool own_number = starts[t] <= Base(t) && Base(t) < starts[t + 1];
  const u32 g = own_number ? t : range_of(starts, args.feature_count, Base(t));
  return {u32(starts[g]), u32(starts[g + 1])};
}

LS_DEVICE void write_plan(const Args& args, Choice choice) {
  if (threadIdx.x == 0) *args.state = {~u64(0), 1, choice.cells, 0, 0};
  __syncthreads();

  const u32 features = args.feature_count;
  u32 cells_so_far = 0;
  for (u32 round = 0; round <= features; round += THREADS) {
    const u32 t = round + threadIdx.x;
    const Sums<u32> cells =
        block_sums(t < features ? cells_of(size_of(args, t), choice.largest_dense) : 0);
    const u32 first_cell = cells_so_far + cells.before;
    cells_so_far += cells.total;
    if (t > features) continue;

    if (!check(args, t)) args.state->sound = 0;
    args.first_ids[t] = u32(first_id(args, t));
    args.first_cells[t] = first_cell;
    args.first_hashed[t] = 0;
    if (t == features) continue;
    args.tables[t] = table_of(args, t, first_cell, choice.largest_dense);
    args.groups[t] = group_of(args, t);
  }
}

LS_DEVICE void clear(const Args& args, Choice choice, u32 sweeper) {
  const u32 cells = choice.cells;
  const u32 first = sweeper * THREADS + threadIdx.x, step = args.sweepers * THREADS;
  for (u32 c = first; c < cells; c += step) args.cells[c] = empty_cell();
  for (u32 word = first; word < cells / SHORTEST_SCAN_TILE + 2; word += step) args.cell_scan[word] = 0;
  // The hash table is empty already. Writing it brings it into the cache far faster than probes would.
  if (!choice.hashes) return;
  for (u32 i = first; i < args.id_count; i += step) reinterpret_cast<u64*>(args.slots)[i] = 0;
}

LS_KERNEL(plan, Args, THREADS) {
  const Choice choice = choose(args);
  for (u32 job = blockIdx.x; job <= args.sweepers; job += gridDim.x) {
    if (job == 0) {
      write_plan(args, choice);
    } else {
      clear(args, choice, job - 1);
    }
  }
}
