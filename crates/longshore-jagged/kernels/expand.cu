// Gives each id its row. The host defines BYTES, a column's.
//
// A thread copies one column for EACH ids. Rows are read through the caches, where the hot ones
// stay, and are written past them.

#include "tile.cuh"
#include "rows.cuh"

typedef Access<BYTES>::Word Word;

struct ExpandArgs {
  const Word* rows;
  const Index* reverse;
  Word* out;
  u64* strays;
  u64 threads;  // APART * `columns` for each APART * EACH ids
  u32 id_count;
  u32 row_count;
  u32 columns;
  u32 unused;
};

// How far apart a thread's ids are. Those between are its neighbours', so that a wave writes one
// stretch of memory however narrow the rows are.
constexpr u32 APART = 32;

LS_KERNEL(expand, ExpandArgs, THREADS) {
  for (u64 thread = ls::grid_thread(); thread < args.threads; thread += ls::grid_threads()) {
    const u32 line = u32(thread / args.columns), column = u32(thread) - line * args.columns;
    const auto position = [&](u32 k) { return (line / APART * EACH + k) * APART + line % APART; };

    u64 row[EACH];
    FOR_EACH(k) row[k] = as_unsigned(args.reverse[lesser(position(k), args.id_count - 1)]);
    Word word[EACH];
    FOR_EACH(k) word[k] = zero_word<Word>();
    FOR_EACH(k) {
      if (row[k] < args.row_count) word[k] = args.rows[row[k] * args.columns + column];
    }
    ls::await_loads();

    u32 stray = args.id_count;
    FOR_EACH(k) {
      if (position(k) >= args.id_count) continue;
      ls::store_once(args.out + u64(position(k)) * args.columns + column, word[k]);
      if (row[k] >= args.row_count) stray = lesser(stray, position(k));
    }
    if (stray < args.id_count && column == 0) report_stray(args.strays, stray, args.row_count);
  }
}
