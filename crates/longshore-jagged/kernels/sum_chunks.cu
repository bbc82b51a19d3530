// Adds up sorted entries. The host defines the types INPUT and OUTPUT, and VALUES, a column's.
//
// A thread takes one column of one chunk of entries, so all have the same work however the ids are
// skewed. A row that lies within the chunk is rounded and stored. For its first and last rows a
// chunk passes on an entry each, whose source is a partial sum in floats if the row goes on beyond
// the chunk. Those entries are sorted too, so the next launch is this one again, on far fewer.

#include "tile.cuh"
#include "group.cuh"
#include "rows.cuh"

typedef Access<VALUES * sizeof(INPUT)>::Word Word;

struct SumArgs {
  const Entry* entries;
  const Word* values;
  OUTPUT* sums;
  u8* stored;       // by row: whether its sum is there
  Entry* passed;    // two for each chunk. Null if there is only one
  float* partials;  // a row for each of those
  u64 threads;      // `columns` for each chunk
  u32 entry_count;
  u32 chunk;  // how many entries one has
  u32 columns;
  u32 unused;
};

// A column of one row.
struct Sum {
  float value[VALUES];
  u32 row;
  bool any;  // whether anything was added. If not, the row was finished by an earlier launch
};

LS_DEVICE void start(Sum& sum, u32 row) {
  UNROLLED for (u32 v = 0; v < VALUES; ++v) sum.value[v] = 0;
  sum.row = row;
  sum.any = false;
}

LS_DEVICE void add(Sum& sum, Word word) {
  INPUT value[VALUES];
  memcpy(value, &word, sizeof word);
  UNROLLED for (u32 v = 0; v < VALUES; ++v) sum.value[v] += float(value[v]);
  sum.any = true;
}

template <class T>
LS_DEVICE void store(T* to, const Sum& sum) {
  constexpr u32 AT_ONCE = VALUES * sizeof(T) > 16 ? 16 / sizeof(T) : VALUES;
  typedef typename Access<AT_ONCE * sizeof(T)>::Word Stored;
  UNROLLED for (u32 first = 0; first < VALUES; first += AT_ONCE) {
    T value[AT_ONCE];
    UNROLLED for (u32 v = 0; v < AT_ONCE; ++v) value[v] = T(sum.value[first + v]);
    Stored word;
    memcpy(&word, value, sizeof word);
    *reinterpret_cast<Stored*>(to + first) = word;
  }
}

// Stores the sum in partial row `partial`, or with NOTHING as its row's result. Returns the source to pass on.
LS_DEVICE u32 finish(const SumArgs& args, const Sum& sum, u32 column, u32 partial) {
  if (!sum.any) return NOTHING;
  if (partial == NOTHING) {
    store(args.sums + (u64(sum.row) * args.columns + column) * VALUES, sum);
    if (column == 0) args.stored[sum.row] = 1;
  } else {
    store(args.partials + (u64(partial) * args.columns + column) * VALUES, sum);
  }
  return partial;
}

LS_DEVICE void sum_chunk(const SumArgs& args, u32 chunk, u32 column) {
  const u32 begin = chunk * args.chunk, end = lesser(begin + args.chunk, args.entry_count);
  const u32 first_row = args.entries[begin].row;
  const u32 row_before = begin > 0 ? args.entries[begin - 1].row : NOTHING;
  const u32 row_after = end < args.entry_count ? args.entries[end].row : NOTHING;

  Sum sum;
  start(sum, first_row);
  u32 first_source = NOTHING;
  for (u32 next = begin; next < end; next += EACH) {
    Entry entry[EACH];
    FOR_EACH(k) entry[k] = args.entries[lesser(next + k, end - 1)];
    const auto adds = [&](u32 k) { return next + k < end && entry[k].source != NOTHING; };
    Word word[EACH];
    // An entry that adds nothing loads the first row: loads behind branches spill registers on gfx1201.
    FOR_EACH(k) word[k] = ls::load_once(args.values + u64(adds(k) ? entry[k].source : 0) * args.columns + column);
    ls::await_loads();

    FOR_EACH(k) {
      if (entry[k].row != sum.row) {
        // NOTHING is all ones, so only a partial sum changes the source.
        first_source &= finish(args, sum, column, sum.row == row_before ? 2 * chunk : NOTHING);
        start(sum, entry[k].row);
      }
      if (adds(k)) add(sum, word[k]);
    }
  }

  const bool shared = sum.row == row_before || sum.row == row_after;
  const u32 last_source = finish(args, sum, column, shared ? 2 * chunk + 1 : NOTHING);
  if (args.passed && column == 0) {
    args.passed[2 * chunk] = {first_row, first_source};
    args.passed[2 * chunk + 1] = {sum.row, last_source};
  }
}

LS_KERNEL(sum_chunks, SumArgs, THREADS) {
  for (u64 thread = ls::grid_thread(); thread < args.threads; thread += ls::grid_threads()) {
    const u32 chunk = u32(thread / args.columns);
    sum_chunk(args, chunk, u32(thread) - chunk * args.columns);
  }
}
